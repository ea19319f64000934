//! Scratch memory: its bound, and a lack of it.

use fastrand::Rng;
use gpu_device_manager::kernel::{Activation, Gemm, Precision};
use gpu_device_manager::{DeviceBuffer, DeviceSlice};

use super::operands::normal;
use super::{can_split, sized, splitting};
use crate::common::{MIB, Rig, assert_same};

/// A pattern of a prime length, repeated on the device.
fn repeated(rig: &Rig, len: usize, mut entry: impl FnMut(&mut Rng) -> f32) -> DeviceBuffer<f32> {
    let random = &mut Rng::with_seed(2);
    let pattern: Vec<_> = (0..len.min(1_000_003)).map(|_| entry(random)).collect();
    let pattern = rig.stream.upload(&pattern).unwrap();
    let mut all = rig.stream.alloc(len).unwrap();
    for start in (0..len).step_by(pattern.len()) {
        let count = pattern.len().min(len - start);
        let mut piece = all.slice_mut(start..start + count).unwrap();
        rig.stream.copy(&mut piece, &pattern.slice(..count).unwrap()).unwrap();
    }
    all
}

/// A product of two matrices in `values`, or of one and its transpose, with every option that a later
/// panel must not apply again. Gives the result, and the most scratch memory that it had.
fn product(
    rig: &Rig,
    values: &DeviceSlice<f32>,
    [m, n, k]: [usize; 3],
    is_symmetric: bool,
    precision: Precision,
) -> (Vec<f32>, usize) {
    let mut c = rig.filled(m * n, 3.0);
    let scalars = rig.stream.upload(&[2.0, -5.0]).unwrap();
    let [alpha, beta] = [0, 1].map(|at| scalars.slice(at..=at).unwrap());
    let rest = values.slice(usize::from(!is_symmetric) * 4..).unwrap();
    let bias = values.slice(..n).unwrap();
    rig.device.reset_peaks().unwrap();
    let before = rig.device.stats().unwrap().in_use;
    let [a, b] = [values.matrix(m, k).unwrap(), rest.matrix(n, k).unwrap().t()];
    let gemm = Gemm::new(a, b, c.matrix_mut(m, n).unwrap()).scale_from(&alpha, &beta);
    gemm.bias(&bias).activation(Activation::Relu).precision(precision).run(&rig.stream).unwrap();
    let scratch = rig.device.stats().unwrap().peak_in_use - before;
    (rig.get(&c), scratch as usize)
}

/// Each pair of operands has more than 512 MiB.
#[test]
fn large_operands_take_at_most_512_mib() {
    let rig = Rig::with(splitting());
    let cases = [
        ([2050, 2040, 40_001], false),
        ([200_001, 770, 765], false),
        ([770, 200_001, 765], false),
        ([9001, 9003, 16_001], false),
        ([4099, 4099, 40_001], true),
    ];
    for (sizes, is_symmetric) in cases {
        let sizes @ [m, n, k] = sized(&rig, sizes);
        let values = repeated(&rig, m.max(n) * k + 4, |random| random.i8(-2..=2).into());
        let [(split, scratch), (full, _)] = [Precision::Split, Precision::Full]
            .map(|precision| product(&rig, &values, sizes, is_symmetric, precision));
        assert!(scratch <= 512 * MIB, "{sizes:?}: {scratch}");
        assert_eq!(scratch > 128 * MIB, is_packed(&rig), "{sizes:?}: {scratch}");
        assert_same(&split, &full);
    }
}

fn is_packed(rig: &Rig) -> bool {
    can_split(rig) && rig.device.properties().compute_capability == (9, 0)
}

#[test]
fn how_much_memory_is_free_changes_no_bit() {
    // The last rows of the second are sliced along k.
    let cases =
        [([1408, 1400, 9000], false), ([3070, 765, 8190], false), ([1925, 1925, 9000], true)];
    for (sizes, is_symmetric) in cases {
        let [plenty, little] = [1 << 30, 48 * MIB].map(|room| {
            let sizes @ [m, n, k] = sized(&Rig::new(), sizes);
            let len = m.max(n) * k + 4;
            let limit = (len + m * n) * size_of::<f32>() + room;
            let rig = Rig::with(splitting().memory_limit(limit as u64));
            let values = repeated(&rig, len, normal);
            let (result, scratch) = product(&rig, &values, sizes, is_symmetric, Precision::Split);
            assert_eq!(scratch > 48 * MIB, is_packed(&rig) && room > 48 * MIB, "{scratch}");
            result
        });
        assert_same(&little, &plenty);
    }
}
