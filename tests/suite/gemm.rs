//! Matrix products. The rules for zero and odd layouts are among the hazards.

use fastrand::Rng;
use gpu_device_manager::kernel::{self, Activation, Gemm, Precision, bf16, f16};
use gpu_device_manager::stream::Library;

use crate::common::*;
use crate::reference::{Case, check_all};

#[test]
fn batches_broadcast_in_every_type() {
    let (rig, mut random) = (Rig::new(), Rng::with_seed(1));
    for _ in 0..40 {
        check_all(&rig, Case { batch: random.usize(2..5), ..Case::random(&mut random) });
    }
    assert_eq!(rig.device.stats().unwrap().handles(Library::Cublas).made, 1);
}

#[test]
fn alpha_and_beta_are_read_from_the_device() {
    let (rig, mut random) = (Rig::new(), Rng::with_seed(2));
    for _ in 0..30 {
        check_all(
            &rig,
            Case { device_scalars: true, batch: random.usize(1..3), ..Case::random(&mut random) },
        );
    }
}

#[test]
fn bias_and_activation_apply_in_every_layout() {
    let (rig, mut random) = (Rig::new(), Rng::with_seed(3));
    let activations = [None, Some(Activation::Relu), Some(Activation::Gelu)];
    for round in 0..90 {
        let (bias, activation) = (round % 4 != 0, activations[round % 3]);
        let (device_scalars, batch) = (random.bool(), random.usize(1..3));
        check_all(
            &rig,
            Case { bias, activation, device_scalars, batch, ..Case::random(&mut random) },
        );
    }
    check_all(
        &rig,
        Case { bias: true, activation: Some(Activation::Relu), ..Case::plain(64, 128, 32) },
    );
}

#[test]
fn one_matrix_serves_a_whole_batch_and_outputs_may_lie_side_by_side() {
    let rig = Rig::new();
    let (a, b) =
        (rig.stream.upload(&[1.0f64, 2.0]).unwrap(), rig.stream.upload(&[10.0, 100.0]).unwrap());
    let mut c = rig.filled(4, 0.0);
    let heads = c.matrix_strided_mut(2, 1, 2).unwrap().batched(2, 1).unwrap();
    kernel::gemm(
        &rig.stream,
        1.0,
        a.matrix(2, 1).unwrap(),
        b.matrix(1, 1).unwrap().batched(2, 1).unwrap(),
        0.0,
        heads,
    )
    .unwrap();
    assert_eq!(rig.get(&c), [10.0, 100.0, 20.0, 200.0]);
}

#[test]
fn sixteen_bit_products_are_summed_in_f32() {
    let rig = Rig::new();
    // Each half of the sum is beyond the largest f16, and they cancel.
    let k = 1 << 18;
    let signs: Vec<f16> =
        (0..k).map(|at| f16::from_f32(if at <= k / 2 { 16.0 } else { -16.0 })).collect();
    let (a, b) = (rig.stream.upload(&signs.repeat(2)).unwrap(), rig.filled(2 * k, f16::ONE));
    let mut c = rig.filled(4, f16::NAN);
    kernel::gemm(
        &rig.stream,
        1.0,
        a.matrix(2, k).unwrap(),
        b.matrix(k, 2).unwrap(),
        0.0,
        c.matrix_mut(2, 2).unwrap(),
    )
    .unwrap();
    assert_all(&rig.get(&c), f16::from_f32(32.0));
}

/// The host backend cuts 16-bit products into tiles, and has loops of its own for thin ones. The long
/// sums here need more than the 8 bits of a `bf16`, so a second rounding shows.
#[test]
fn long_and_thin_products_are_rounded_once_in_every_layout() {
    let (rig, mut random) = (Rig::new(), Rng::with_seed(5));
    let thin = [[1, 4201, 11], [4201, 3, 11], [16, 37, 2100], [37, 2, 4201], [1, 1, 4201]];
    let tiled = [[1050, 17, 9], [17, 1050, 9], [17, 19, 4201], [17, 19, 0]];
    for sizes in thin.into_iter().chain(tiled) {
        for layout in 0..8 {
            let mut case = Case { sizes, bias: true, ..Case::random(&mut random) };
            for (bit, place) in case.places.iter_mut().enumerate() {
                place.transposed = layout >> bit & 1 == 1;
            }
            case.activation = random.bool().then_some(Activation::Relu);
            case.check::<bf16>(&rig);
            case.check::<f16>(&rig);
        }
    }
}

#[test]
fn the_same_call_gives_the_same_bits_on_any_stream() {
    let (rig, mut random) = (Rig::new(), Rng::with_seed(4));
    // A long inner dimension makes a GPU split the sums.
    let (n, k) = (48, 20_000);
    let a = rig.stream.upload(&(0..n * k).map(|_| random.f32() - 0.5).collect::<Vec<_>>()).unwrap();
    let multiply = |stream| {
        let (mut c, a) = (rig.stream.alloc::<f32>(n * n).unwrap(), a.matrix(n, k).unwrap());
        kernel::sgemm(&stream, 1.0, a, a.t(), 0.0, c.matrix_mut(n, n).unwrap()).unwrap();
        c.into_cast::<u32>().unwrap()
    };
    let results = [rig.stream.clone(), rig.other(), rig.other(), rig.other()].map(multiply);
    results[1..].iter().for_each(|result| assert_same(&rig.get(result), &rig.get(&results[0])));
}

#[test]
fn mismatched_operands_are_named_and_change_nothing() {
    let rig = Rig::new();
    let (input, mut c) = (rig.filled(64, 1.0f32), rig.filled(64, 5.0f32));
    let matrix = |rows, columns| input.matrix(rows, columns).unwrap();
    let result = kernel::sgemm(
        &rig.stream,
        1.0,
        matrix(2, 3),
        matrix(5, 4).t(),
        0.0,
        c.matrix_mut(2, 5).unwrap(),
    );
    assert_fails(result, "sgemm: inner dimensions differ: a is 2×3, b is 4×5 (transposed)");
    let result = kernel::sgemm(
        &rig.stream,
        1.0,
        matrix(2, 3),
        matrix(3, 4),
        0.0,
        c.matrix_mut(4, 2).unwrap(),
    );
    assert_fails(result, "c is 4×2, but the product of 2×3 and 3×4 is 2×4");
    let result =
        Gemm::new(matrix(2, 2).batched(3, 0).unwrap(), matrix(2, 2), c.matrix_mut(2, 2).unwrap())
            .run(&rig.stream);
    assert_fails(result, "batch counts differ: a has 3, b 1, c 1");
    let result = Gemm::new(matrix(2, 2), matrix(2, 3), c.matrix_mut(2, 3).unwrap())
        .bias(&input)
        .run(&rig.stream);
    assert_fails(result, "the bias has 64 elements, but c has 3 columns");
    let result = Gemm::new(matrix(1, 1), matrix(1, 1), c.matrix_mut(1, 1).unwrap())
        .scale_from(&input, &input)
        .run(&rig.stream);
    assert_fails(result, "must be one element each, not 64 and 64");
    for stride in [0, 1, 4] {
        assert_fails(c.matrix_strided_mut(2, 2, 3).unwrap().batched(2, stride), "outputs overlap");
    }
    assert_all(&rig.get(&c), 5.0);

    let (doubles, mut out) = (rig.filled(1, 1.0f64), rig.filled(1, 1.0f64));
    let gemm = Gemm::new(
        doubles.matrix(1, 1).unwrap(),
        doubles.matrix(1, 1).unwrap(),
        out.matrix_mut(1, 1).unwrap(),
    );
    assert_fails(
        gemm.precision(Precision::Tf32).run(&rig.stream),
        "Tf32 is a precision of F32, not of F64",
    );
    assert_works(&rig.stream);
}
