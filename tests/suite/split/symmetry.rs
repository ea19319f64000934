//! A matrix times its own transpose.

use fastrand::Rng;
use gpu_device_manager::kernel::{Activation, Gemm, Precision};

use super::operands::normal;
use super::{can_split, sized, splitting};
use crate::common::{Rig, assert_same};

/// Lines, the inner dimension and the batch. They take the packed product, tiles that are square
/// and that are not, and one cluster to a tile or several.
const SIZES: [[usize; 3]; 5] =
    [[1925, 901, 1], [1027, 515, 1], [381, 515, 9], [125, 30_003, 1], [270, 9000, 1]];

#[derive(Clone, Copy)]
struct Gram {
    sizes: [usize; 3],
    /// Whether it is aᵀ·a.
    is_transposed: bool,
    beta: f32,
    has_epilogue: bool,
}

impl Gram {
    /// `c` is the result before the product.
    fn run(self, rig: &Rig, a: &[f32], c: &[f32], precision: Precision) -> Vec<f32> {
        let [n, k, batch] = self.sizes;
        let bias: Vec<_> = (0..n).map(|column| (column % 13) as f32).collect();
        let [a, mut c, bias] = [a, c, &bias].map(|values| rig.stream.upload(values).unwrap());
        let a =
            if self.is_transposed { a.matrix(k, n).unwrap().t() } else { a.matrix(n, k).unwrap() };
        let a = a.batched(batch, n * k).unwrap();
        let result = c.matrix_mut(n, n).unwrap().batched(batch, n * n).unwrap();
        let mut gemm = Gemm::new(a, a.t(), result).scale(-2.0, self.beta).precision(precision);
        if self.has_epilogue {
            gemm = gemm.bias(&bias).activation(Activation::Relu);
        }
        gemm.run(&rig.stream).unwrap();
        rig.get(&c)
    }
}

/// Each size with the GPU's own kernels, and the small ones with those of an A100. `test` also gets a count.
fn on_every_size(mut test: impl FnMut(&Rig, [usize; 3], usize)) {
    for is_portable in [false, true] {
        let rig = Rig::with(splitting().split_portable(is_portable));
        for (round, sizes) in SIZES.into_iter().enumerate().skip(2 * usize::from(is_portable)) {
            let [n, k, _] = sized(&rig, sizes);
            test(&rig, [n, k, sizes[2]], round + usize::from(is_portable));
        }
    }
}

#[test]
fn the_result_is_symmetric_to_the_bit() {
    let random = &mut Rng::with_seed(3);
    on_every_size(|rig, sizes @ [n, k, batch], round| {
        let mut a: Vec<_> = (0..batch * n * k).map(|_| normal(random)).collect();
        // Its tiles are computed again.
        a[n * k / 2] = 1e15;
        let mirror = |at: usize| at / (n * n) * n * n + at % n * n + at / n % n;
        let c: Vec<_> = (0..batch * n * n).map(|at| (at.min(mirror(at)) % 101) as f32).collect();
        for beta in [0.0, 0.3] {
            let gram = Gram { sizes, is_transposed: round % 2 == 1, beta, has_epilogue: false };
            let [split, full] =
                [Precision::Split, Precision::Full].map(|it| gram.run(rig, &a, &c, it));
            assert_eq!(split != full, can_split(rig), "{sizes:?}");
            assert_same(&split, &(0..c.len()).map(|at| split[mirror(at)]).collect::<Vec<_>>());
            let diagonal = |at: usize| full[at / (n * n) * n * n + at % n * (n + 1)].abs().sqrt();
            for at in 0..c.len() {
                let scale = diagonal(at) * diagonal(mirror(at)) + 100.0;
                assert!((split[at] - full[at]).abs() < 1e-4 * scale, "{sizes:?}: entry {at}");
            }
        }
    });
}

#[test]
fn each_triangle_has_its_own_old_values_and_bias() {
    let random = &mut Rng::with_seed(4);
    on_every_size(|rig, sizes @ [n, k, batch], round| {
        let a: Vec<f32> = (0..batch * n * k).map(|_| random.i8(-2..=2).into()).collect();
        let c: Vec<f32> = (0..batch * n * n).map(|_| random.i8(..).into()).collect();
        let gram = Gram { sizes, is_transposed: round % 2 == 0, beta: 3.0, has_epilogue: true };
        let [split, full] = [Precision::Split, Precision::Full].map(|it| gram.run(rig, &a, &c, it));
        assert_same(&split, &full);
    });
}
