//! Split precision, beside full precision and a product in `f64`.

mod exactness;
mod operands;
mod scratch;
mod symmetry;
mod values;

use fastrand::Rng;
use gpu_device_manager::kernel::{Activation, Gemm, Precision, sgemm};
use gpu_device_manager::{Backend, Config};

use self::operands::{Operands, normal};
use crate::child::{Child, hiding};
use crate::common::*;
use crate::reference::{Case, Place};

/// Odd sizes that between them take every kernel, as a test below makes sure.
const PATHS: [[usize; 3]; 7] = [
    [1283, 1411, 777],
    [767, 765, 771],
    [20_011, 125, 108],
    [61, 4099, 1027],
    [8195, 31, 515],
    [15, 4101, 1025],
    [125, 61, 30_003],
];

pub fn can_split(rig: &Rig) -> bool {
    backend() == Backend::Cuda
        && [(9, 0), (8, 0)].contains(&rig.device.properties().compute_capability)
}

/// Sizes that a GPU splits. The host computes in full at any size, so it takes small ones.
fn sized(rig: &Rig, sizes: [usize; 3]) -> [usize; 3] {
    sizes.map(|size| if rig.is_host() { size % 61 + 40 } else { size })
}

fn splitting() -> Config {
    Config::default().sgemm_precision(Precision::Split)
}

/// Runs `test` on each of [`PATHS`], with the GPU's own kernels and with those of an A100.
fn on_every_path(mut test: impl FnMut(&Rig, [usize; 3])) {
    for is_portable in [false, true] {
        let rig = Rig::with(splitting().split_portable(is_portable));
        let paths = if is_portable { &PATHS[3..] } else { &PATHS };
        paths.iter().for_each(|&sizes| test(&rig, sized(&rig, sizes)));
    }
}

#[test]
fn the_sizes_of_these_tests_take_every_kernel() {
    let child = Child::running(|_| {
        gpu_device_manager::init_logging();
        on_every_path(|rig, [m, n, k]| Case::plain(m, n, k).check::<f32>(rig));
    });
    let log = child.run("", &[("RUST_LOG", "debug")]);
    let ampere =
        ["Ampere, width: 16", "Ampere, width: 32", "Ampere, width: 64", "b: true", "b: false"];
    let hopper = [
        "Packed",
        "Hopper, width: 16",
        "Hopper, width: 32",
        "Hopper, width: 64",
        "width: 128",
        "Some(Persistence",
    ];
    let expected = match Rig::new().device.properties().compute_capability {
        _ if backend() == Backend::Hip => vec!["computed in full"],
        (9, 0) => [&ampere[..], &hopper].concat(),
        (8, 0) => ampere.to_vec(),
        _ => vec!["computed in full"],
    };
    expected.iter().for_each(|words| assert!(log.contains(words), "{words}: {log}"));
}

#[test]
fn every_layout_and_option_is_taken() {
    let (mut random, mut round) = (Rng::with_seed(8), 0);
    let activations = [None, Some(Activation::Relu), Some(Activation::Gelu)];
    on_every_path(|rig, odd| {
        // Rows that are aligned to 16 bytes are copied another way.
        for (is_aligned, transposes) in (0..8).map(|bits| (bits >= 4, bits % 4)) {
            round += 1;
            let places =
                [transposes & 1 == 1, transposes & 2 == 2, random.bool()].map(|transposed| {
                    let place = Place { transposed, ..Place::random(&mut random) };
                    let scale = if is_aligned { 4 } else { 1 };
                    Place { offset: place.offset * scale, padding: place.padding * scale, ..place }
                });
            let case = Case {
                sizes: odd.map(|size| if is_aligned { size.next_multiple_of(4) } else { size }),
                places,
                batch: if round % 5 == 0 { 2 } else { 1 },
                alpha: if round % 23 == 0 { 0.0 } else { -2.0 },
                bias: random.bool(),
                activation: activations[round % 3],
                device_scalars: random.bool(),
                ..Case::random(&mut random)
            };
            case.check::<f32>(rig);
        }
    });
    Case::plain(3, 4, 5).check::<f64>(&Rig::with(splitting()));
}

#[test]
fn random_shapes_and_batches_are_right() {
    for is_portable in [false, true] {
        let (rig, mut random) =
            (Rig::with(splitting().split_portable(is_portable)), Rng::with_seed(9));
        for _ in 0..40 {
            let sizes = [(); 3].map(|()| 2f64.powf(random.f64() * 12.0) as usize);
            let sizes @ [m, n, k] = sized(&rig, sizes);
            let most = if rig.is_host() { 2 } else { (1 << 22) / (m * n + m * k + n * k) };
            let batch = random.usize(1..=most.clamp(1, 300));
            Case { sizes, batch, ..Case::random(&mut random) }.check::<f32>(&rig);
        }
    }
}

/// On 132 multiprocessors the last rows or columns of these are sliced along k.
#[test]
fn a_result_of_little_more_than_a_wave_of_tiles_is_right_in_both_parts() {
    let (rig, mut random) = (Rig::with(splitting()), Rng::with_seed(8));
    for layout in 0..4 {
        let mut case =
            Case { sizes: sized(&rig, [2830, 765, 1100]), bias: true, ..Case::random(&mut random) };
        case.places[2].transposed = layout & 1 > 0;
        if layout & 2 > 0 {
            case.sizes.swap(0, 1);
        }
        case.check::<f32>(&rig);
    }
}

/// As attention lays them out: the step from one matrix to the next is less than a row.
#[test]
fn heads_that_lie_side_by_side_are_one_batch() {
    let rig = Rig::with(splitting());
    let ([tokens, _, size], heads) = (sized(&rig, [500, 0, 128]), 12);
    let values: Vec<_> = (0..tokens * heads * size).map(|at| (at * at % 1021 % 7) as f32).collect();
    let x = rig.stream.upload(&values).unwrap();
    let scores = [Precision::Split, Precision::Full].map(|precision| {
        let mut scores = rig.stream.alloc(heads * tokens * tokens).unwrap();
        let q = x.matrix_strided(tokens, size, heads * size).unwrap().batched(heads, size).unwrap();
        let c = scores
            .matrix_strided_mut(tokens, tokens, tokens)
            .unwrap()
            .batched(heads, tokens * tokens)
            .unwrap();
        Gemm::new(q, q.t(), c).precision(precision).run(&rig.stream).unwrap();
        rig.get(&scores)
    });
    assert_same(&scores[0], &scores[1]);
}

#[test]
fn a_split_product_is_ordered_captured_and_the_same_on_any_stream() {
    on_every_path(|rig, sizes| {
        // A few entries need the slower arithmetic.
        let operands =
            Operands::new(sizes, |random, operand, line, at| match (operand, line, at) {
                (0, 1, 3) => 1e30,
                (1, _, 3) => 0.0,
                _ => normal(random),
            });
        // The kernels are compiled and loaded inside the capture.
        let (graph, mut c) = rig.stream.capture(|s| Ok(operands.queue(s, |x| x, None))).unwrap();
        let expected = operands.product(rig, Precision::Split);
        assert_eq!(expected != operands.product(rig, Precision::Full), can_split(rig));
        for _ in 0..2 {
            Gate::on(&rig.stream).open_soon();
            rig.stream.fill(&mut c, 0.0).unwrap();
            graph.replay(&rig.other()).unwrap();
            assert_same(&rig.get(&c), &expected);
        }
        assert_same(&rig.get(&operands.queue(&rig.other(), |x| x, None)), &expected);
    });
}

/// In the first, thread blocks wait for each other between tiles, though the other stream may hold their
/// multiprocessors. In the second, the wide operand is kept out of the cache.
#[test]
fn products_larger_than_the_cache_run_side_by_side() {
    let rig = Rig::with(splitting());
    for sizes in [[2100, 2090, 4200], [20, 3300, 4100]] {
        let operands =
            Operands::new(sized(&rig, sizes), |random, _, _, _| random.i8(-2..=2).into());
        let streams = [rig.other(), rig.other()];
        streams.iter().for_each(|stream| Gate::on(stream).open_soon());
        let results = streams.each_ref().map(|stream| operands.queue(stream, |x| x, None));
        let expected = operands.product(&rig, Precision::Full);
        results.iter().for_each(|c| assert_same(&rig.get(c), &expected));
    }
}

/// Our kernels start before the one ahead of them has ended, and share its scratch memory.
#[test]
fn each_product_of_a_chain_sees_the_whole_of_the_one_before() {
    let rig = Rig::with(splitting());
    for [m, n, _] in [[2052, 2180, 0], [768, 764, 0], [12, 4100, 0]].map(|it| sized(&rig, it)) {
        // Each product moves the columns one place to the right.
        let shift: Vec<_> = (0..n * n).map(|at| f32::from((at / n + 1) % n == at % n)).collect();
        let mut expected: Vec<_> = (0..m * n).map(|at| (at % 2039) as f32).collect();
        let [shift, mut x, mut y] =
            [&shift, &expected, &expected].map(|it| rig.stream.upload(it).unwrap());
        for _ in 0..20 {
            let (from, by) = (x.matrix(m, n).unwrap(), shift.matrix(n, n).unwrap());
            sgemm(&rig.stream, 1.0, from, by, 0.0, y.matrix_mut(m, n).unwrap()).unwrap();
            std::mem::swap(&mut x, &mut y);
        }
        expected.chunks_mut(n).for_each(|row| row.rotate_right(20));
        assert_same(&rig.get(&x), &expected);
    }
}

#[test]
fn a_product_that_cannot_be_split_is_computed_in_full_and_the_log_says_why() {
    let child = Child::running(|case| {
        gpu_device_manager::init_logging();
        let rig = Rig::new();
        let sizes = sized(&rig, if case == "small" { [64; 3] } else { [1408, 1408, 6000] });
        let operands = Operands::new(sizes, |random, _, _, _| random.f32());
        let by_default = rig.get(&operands.queue(&rig.stream, |x| x, None));
        assert_same(&by_default, &operands.product(&rig, Precision::Full));
    });
    let (folder, without_nvrtc) = hiding(&["libnvrtc.so.12", "libnvrtc.so.13"]);
    let path = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let can_split = can_split(&Rig::new());
    for (case, path, reason) in [
        ("small", path, "splitting would be slower"),
        ("library", without_nvrtc, "NVRTC could not be loaded"),
    ] {
        let wheels = if case == "library" { folder.path().to_str().unwrap() } else { "" };
        let log = child.run(
            case,
            &[
                ("GPU_MANAGER_SGEMM", " Split"),
                ("RUST_LOG", "debug"),
                ("LD_LIBRARY_PATH", &path),
                ("PYTHONPATH", wheels),
            ],
        );
        let reason = match (can_split, backend()) {
            (true, _) => reason,
            (_, Backend::Hip) => "one of NVIDIA's GPUs",
            _ => "they need compute capability 9.0",
        };
        assert!(
            log.lines().any(|line| line.contains("computed in full") && line.contains(reason)),
            "{case}: {log}"
        );
    }
}
