//! Split precision, beside full precision and a product in `f64`.

use fastrand::Rng;
use gpu_device_manager::kernel::{self, Activation, Gemm, Precision};
use gpu_device_manager::{Config, DeviceBuffer, Stream};

use crate::child::{Child, hiding};
use crate::common::*;
use crate::reference::{Case, Place};

fn can_split(rig: &Rig) -> bool {
    rig.device.properties().compute_capability == (9, 0)
}

/// Sizes that a GPU splits. The host computes in full at any size, so it takes small ones.
fn sized(rig: &Rig, sizes: [usize; 3]) -> [usize; 3] {
    sizes.map(|size| if rig.is_host() { size % 61 + 40 } else { size })
}

const ODD: [usize; 3] = [1283, 1411, 777];

fn normal(random: &mut Rng) -> f32 {
    ((-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos())
        as f32
}

/// Row-major operands of m×k and k×n.
struct Operands {
    sizes: [usize; 3],
    a: Vec<f32>,
    b: Vec<f32>,
}

impl Operands {
    /// `entry` gets the operand, the line (a row of a or a column of b) and the index along k.
    fn new(
        sizes @ [m, n, k]: [usize; 3],
        mut entry: impl FnMut(&mut Rng, usize, usize, usize) -> f32,
    ) -> Self {
        let random = &mut Rng::with_seed(6);
        let a = (0..m * k).map(|at| entry(random, 0, at / k, at % k)).collect();
        Self { sizes, a, b: (0..k * n).map(|at| entry(random, 1, at % n, at / n)).collect() }
    }

    fn queue<T: kernel::Element>(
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

    fn product(&self, rig: &Rig, precision: Precision) -> Vec<f32> {
        rig.get(&self.queue(&rig.stream, |x| x, Some(precision)))
    }

    /// Checks each entry against the bound, and gives the normwise errors of split and of full.
    fn check(&self, rig: &Rig, name: &str) -> [f64; 2] {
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

#[test]
fn ordinary_inputs_are_as_accurate_as_in_full() {
    let rig = Rig::new();
    for sizes in [ODD, [1536, 1408, 4096], [4001, 4003, 130], [200, 40_001, 513]] {
        for is_positive in [false, true] {
            let entry =
                |random: &mut Rng, _, _, _| if is_positive { random.f32() } else { normal(random) };
            let [split, full] = Operands::new(sized(&rig, sizes), entry).check(&rig, "ordinary");
            assert!(split <= full.max(5e-7), "{sizes:?}: {split:e} against {full:e}");
            assert_eq!(split != full, can_split(&rig), "{sizes:?}");
        }
    }
}

#[test]
fn hostile_values_stay_within_the_bound() {
    fn power(random: &mut Rng, exponents: std::ops::Range<i32>) -> f32 {
        (f64::from(random.f32() + 1.0) * 2f64.powi(random.i32(exponents))) as f32
            * if random.bool() { 1.0 } else { -1.0 }
    }
    type Entry = fn(&mut Rng, usize, usize, usize) -> f32;
    let cases: [(&str, Entry); 11] = [
        ("the whole range", |random, _, _, _| power(random, -149..127)),
        ("a wide range without overflow", |random, _, _, _| power(random, -60..55)),
        ("lines of very different sizes", |random, _, line, _| {
            normal(random) * 2f32.powi(line as i32 % 120 - 65)
        }),
        ("subnormals by large values", |random, operand, _, _| {
            power(random, if operand == 0 { -149..-127 } else { 100..110 })
        }),
        ("subnormal results", |random, _, _, _| power(random, -75..-68)),
        ("near the largest f32", |random, operand, _, _| {
            power(random, if operand == 0 { 126..127 } else { -8..-3 })
        }),
        ("a wide range by the identity", |random, operand, line, at| {
            if operand == 0 { power(random, -40..0) } else { f32::from(line == at) }
        }),
        ("normal values by the identity", |random, operand, line, at| {
            if operand == 0 { normal(random) } else { f32::from(line == at) }
        }),
        ("giants that meet only zeros", |random, operand, line, at| match (operand, at) {
            (0, 3) if line % 300 == 1 => 1e30,
            (1, 3) => 0.0,
            _ => normal(random),
        }),
        ("infinities and NaNs", |random, operand, line, at| match (operand, line % 400, at) {
            (0, 5, 9) | (1, 7, 11) => f32::INFINITY,
            (0, 20, 1) | (1, 7, 12) => f32::NEG_INFINITY,
            (_, 33, 30) => f32::NAN,
            (1, 2, 9) => 0.0,
            _ => normal(random),
        }),
        ("lines of zeros", |random, _, line, _| if line % 3 == 0 { 0.0 } else { normal(random) }),
    ];
    let rig = Rig::new();
    cases
        .into_iter()
        .for_each(|(name, entry)| _ = Operands::new(sized(&rig, ODD), entry).check(&rig, name));
}

#[test]
fn every_layout_and_option_is_taken() {
    let (rig, mut random) =
        (Rig::with(Config::default().sgemm_precision(Precision::Split)), Rng::with_seed(8));
    let activations = [None, Some(Activation::Relu), Some(Activation::Gelu)];
    for round in 0..10 {
        let places = [0, 1, 2]
            .map(|at| Place { transposed: round >> at & 1 == 1, ..Place::random(&mut random) });
        let case = Case {
            sizes: sized(&rig, [ODD, [1409, 1280, 641]][round % 2]),
            places,
            batch: if round == 8 { 2 } else { 1 },
            alpha: if round == 9 { 0.0 } else { -2.0 },
            bias: round % 2 == 1 || round == 4,
            activation: activations[round % 3],
            device_scalars: round % 4 == 2,
            ..Case::random(&mut random)
        };
        case.check::<f32>(&rig);
    }
    Case::plain(3, 4, 5).check::<f64>(&rig);
}

#[test]
fn a_split_product_is_ordered_captured_and_the_same_on_any_stream() {
    let rig = Rig::with(Config::default().sgemm_precision(Precision::Split));
    let operands = Operands::new(sized(&rig, ODD), |random, _, _, _| normal(random));
    // The kernels are compiled and loaded inside the capture.
    let (graph, mut c) = rig.stream.capture(|s| Ok(operands.queue(s, |x| x, None))).unwrap();
    let expected = operands.product(&rig, Precision::Split);
    assert_eq!(expected != operands.product(&rig, Precision::Full), can_split(&rig));
    for _ in 0..2 {
        Gate::on(&rig.stream).open_soon();
        rig.stream.fill(&mut c, 0.0).unwrap();
        graph.replay(&rig.other()).unwrap();
        assert_same(&rig.get(&c), &expected);
    }
    assert_same(&rig.get(&operands.queue(&rig.other(), |x| x, None)), &expected);
}

#[test]
fn a_product_that_cannot_be_split_is_computed_in_full_and_the_log_says_why() {
    let child = Child::running(|case| {
        gpu_device_manager::init_logging();
        // Room for 72 MiB of operands and result and for cuBLAS's workspace, but not for scratch memory.
        let rig = Rig::with(Config::default().memory_limit(if case == "memory" {
            108 << 20
        } else {
            1 << 30
        }));
        let sizes = sized(&rig, if case == "small" { [64; 3] } else { [1408, 1408, 6000] });
        let operands = Operands::new(sizes, |random, _, _, _| random.f32());
        let by_default = rig.get(&operands.queue(&rig.stream, |x| x, None));
        assert_same(&by_default, &operands.product(&rig, Precision::Full));
    });
    let (_folder, without_nvrtc) = hiding(&["libnvrtc.so.12", "libnvrtc.so.13"]);
    let path = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let can_split = can_split(&Rig::new());
    for (case, path, reason) in [
        ("small", path.clone(), "splitting would be slower"),
        ("memory", path.clone(), "for lack of scratch memory"),
        ("library", without_nvrtc, "NVRTC could not be loaded"),
    ] {
        let log = child.run(
            case,
            &[("GPU_MANAGER_SGEMM", " Split"), ("RUST_LOG", "debug"), ("LD_LIBRARY_PATH", &path)],
        );
        let reason = if can_split { reason } else { "they need compute capability 9.0" };
        assert!(
            log.lines().any(|line| line.contains("computed in full") && line.contains(reason)),
            "{case}: {log}"
        );
    }
}
