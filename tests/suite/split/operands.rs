//! Operands made entry by entry, and the check of their product against one in `f64`.

use std::f64::consts::TAU;
use std::sync::LazyLock;

use fastrand::Rng;
use gpu_device_manager::kernel::{self, Gemm, Precision};
use gpu_device_manager::{DeviceBuffer, Stream};

use crate::common::Rig;

pub fn normal(random: &mut Rng) -> f32 {
    static DRAWN: LazyLock<Vec<f32>> = LazyLock::new(|| {
        let mut random = Rng::with_seed(5);
        let mut draw = || (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos();
        (0..=u16::MAX).map(|_| draw() as f32).collect()
    });
    DRAWN[usize::from(random.u16(..))]
}

/// Row-major operands of m×k and k×n.
pub struct Operands {
    sizes: [usize; 3],
    pub a: Vec<f32>,
    pub b: Vec<f32>,
}

impl Operands {
    /// `entry` gets the operand, the line (a row of a or a column of b) and the index along k.
    pub fn new(
        sizes @ [m, n, k]: [usize; 3],
        mut entry: impl FnMut(&mut Rng, usize, usize, usize) -> f32,
    ) -> Self {
        let random = &mut Rng::with_seed(6);
        let a = (0..m * k).map(|at| entry(random, 0, at / k, at % k)).collect();
        Self { sizes, a, b: (0..k * n).map(|at| entry(random, 1, at % n, at / n)).collect() }
    }

    pub fn queue<T: kernel::Element>(
        &self,
        stream: &Stream,
        convert: fn(f32) -> T,
        precision: Option<Precision>,
    ) -> DeviceBuffer<T> {
        let [m, n, k] = self.sizes;
        let [a, b] = [&self.a, &self.b].map(|values| {
            stream.upload(&values.iter().map(|&x| convert(x)).collect::<Vec<_>>()).unwrap()
        });
        let mut c = stream.alloc(m * n).unwrap();
        let gemm = Gemm::new(
            a.matrix(m, k).unwrap(),
            b.matrix(k, n).unwrap(),
            c.matrix_mut(m, n).unwrap(),
        );
        precision.into_iter().fold(gemm, Gemm::precision).run(stream).unwrap();
        c
    }

    pub fn product(&self, rig: &Rig, precision: Precision) -> Vec<f32> {
        rig.get(&self.queue(&rig.stream, |x| x, Some(precision)))
    }

    /// Checks each entry against the bound, and gives the normwise errors of split and of full.
    pub fn check(&self, rig: &Rig, name: &str) -> [f64; 2] {
        let exact = rig.get(&self.queue(&rig.stream, f64::from, None));
        let scale = rig.get(&self.queue(&rig.stream, |x| f64::from(x.abs()), None));
        let [split, full] =
            [Precision::Split, Precision::Full].map(|precision| self.product(rig, precision));
        // No f32 is nearer than this to a result among the subnormals.
        let error = |found: &[f32], at: usize| {
            ((f64::from(found[at]) - exact[at]).abs() - 2f64.powi(-150)).max(0.0)
        };
        let relative = |found: &[f32], at: usize| {
            if error(found, at) == 0.0 { 0.0 } else { error(found, at) / scale[at] }
        };
        let worst = (0..exact.len())
            .filter(|&at| full[at].is_finite())
            .map(|at| relative(&full, at))
            .fold(0.0, f64::max);
        for (at, (&found, &exact)) in split.iter().zip(&exact).enumerate() {
            let is_same = |other: f32| found == other || (found.is_nan() && other.is_nan());
            let is_right = match found.is_finite() && exact.is_finite() {
                true => relative(&split, at) <= (2.0 * worst).max(1e-6),
                false => is_same(full[at]) || is_same(exact as f32),
            };
            assert!(
                is_right,
                "{name}: entry {at} is {found:e}, in full {:e}, exactly {exact:e}, of {:e}",
                full[at], scale[at]
            );
        }
        let norm = |value: &dyn Fn(usize) -> f64| {
            (0..exact.len()).map(|at| value(at).powi(2)).sum::<f64>().sqrt()
        };
        [split, full].map(|found| norm(&|at| error(&found, at)) / norm(&|at| exact[at]))
    }
}
