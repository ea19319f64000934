//! The error bound, on every path.

use fastrand::Rng;
use gpu_device_manager::kernel::{Gemm, Precision};

use super::operands::{Operands, normal};
use super::{PATHS, can_split, on_every_path, sized, splitting};
use crate::common::{Rig, assert_same};

fn power(random: &mut Rng, exponents: std::ops::Range<i32>) -> f32 {
    let exponent = (1023 + random.i32(exponents)) as u64;
    f64::from_bits(random.u64(..) & !(0x7ff << 52) | exponent << 52) as f32
}

#[test]
fn ordinary_inputs_are_as_accurate_as_in_full() {
    on_every_path(|rig, sizes| {
        for is_positive in [false, true] {
            let entry =
                |random: &mut Rng, _, _, _| if is_positive { random.f32() } else { normal(random) };
            let [split, full] = Operands::new(sizes, entry).check(rig, "ordinary");
            assert!(split <= full.max(5e-7), "{sizes:?}: {split:e} against {full:e}");
            assert_eq!(split != full, can_split(rig), "{sizes:?}");
        }
    });
}

#[test]
fn hostile_values_stay_within_the_bound() {
    type Entry = fn(&mut Rng, usize, usize, usize) -> f32;
    let cases: [(&str, Entry); 20] = [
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
        ("softmax rows", |random, operand, _, _| {
            if operand == 0 { (15.0 * normal(random) - 50.0).exp() } else { normal(random) }
        }),
        ("softmax rows by few non-zeros", |random, operand, _, _| match operand {
            0 => (15.0 * normal(random) - 50.0).exp(),
            _ if random.u8(..100) == 0 => normal(random),
            _ => 0.0,
        }),
        ("softmax rows by softmax columns", |random, _, _, _| (15.0 * normal(random) - 50.0).exp()),
        ("softmax lines in some tiles only", |random, _, line, _| match line / 128 % 3 {
            1 => (15.0 * normal(random) - 50.0).exp(),
            _ => normal(random),
        }),
        ("entries at the edge of what the halves hold", |random, operand, line, at| {
            match (operand, at) {
                (0, 0) => 1.0,
                (0, _) => power(random, -40..-24),
                (_, 0) => 2f32.powi(-(line as i32 % 30)),
                _ => power(random, -1..0),
            }
        }),
        ("giants that cancel", |random, operand, _, at| match (operand, at) {
            (1, 8) => -2f32.powi(42),
            (_, 0 | 8) => 2f32.powi(42),
            _ => normal(random),
        }),
        ("giants that cancel far apart, beyond the largest f32", |random, operand, _, at| {
            match (operand, at) {
                (1, 700) => -2f32.powi(70),
                (_, 0 | 700) => 2f32.powi(70),
                _ => normal(random) * 2f32.powi(58),
            }
        }),
        ("many infinities and NaNs", |random, _, line, _| match random.u16(..1000) {
            0 if line % 2 == 0 => f32::NAN,
            1 => f32::INFINITY,
            _ => normal(random),
        }),
        ("infinities by lines of zeros", |random, operand, line, at| {
            match (operand, line % 2, at) {
                (0, 0, 5) => f32::INFINITY,
                (1, 0, _) => 0.0,
                _ => normal(random),
            }
        }),
    ];
    on_every_path(|rig, sizes| {
        // Drawing millions of values takes far longer than multiplying them.
        std::thread::scope(|scope| {
            for (name, entry) in cases {
                scope.spawn(move || {
                    Operands::new(sizes, entry).check(rig, &format!("{name}, {sizes:?}"))
                });
            }
        });
    });
}

/// A thread block whose first block of k fails gives up early, while others of its cluster may go on.
#[test]
fn long_sums_that_fail_early_or_late_are_computed_again() {
    for is_portable in [false, true] {
        let rig = Rig::with(splitting().split_portable(is_portable));
        for sizes in [[15, 4100, 2100], [31, 4100, 2100], [61, 4099, 2101]] {
            let sizes @ [.., k] = sized(&rig, sizes);
            let operands =
                Operands::new(sizes, |random, operand, line, at| match (operand, line % 700) {
                    (1, 3) if at == 2 => f32::INFINITY,
                    (1, 200) if at == k - 1 => f32::NAN,
                    (1, 400) => f32::NAN,
                    _ => normal(random),
                });
            operands.check(&rig, &format!("{sizes:?}"));
        }
    }
}

/// With one term to an entry there is no error of summing, so this is the error of splitting alone.
#[test]
fn a_single_term_is_within_the_documented_bound() {
    on_every_path(|rig, sizes @ [_, n, k]| {
        let operands = Operands::new(sizes, |random, operand, line, at| {
            if operand == 0 || at == line % k { power(random, -12..12) } else { 0.0 }
        });
        for (at, found) in operands.product(rig, Precision::Split).into_iter().enumerate() {
            let (row, column) = (at / n, at % n);
            let exact = f64::from(operands.a[row * k + column % k])
                * f64::from(operands.b[column % k * n + column]);
            assert!(
                (f64::from(found) / exact - 1.0).abs() < 7e-7,
                "{sizes:?}: {found:e} for {exact:e}"
            );
        }
    });
}

/// Each thread block of the packed product takes several tiles, and what it does for one overlaps with the next.
#[test]
fn tiles_of_every_kind_may_follow_each_other() {
    let rig = Rig::with(splitting());
    for sizes in [[3203, 2819, 520], [4099, 3075, 190]] {
        let operands = Operands::new(sized(&rig, sizes), |random, _, line, at| {
            match (line / 128 % 7, line % 128, at) {
                (1 | 2, ..) => (15.0 * normal(random) - 50.0).exp(),
                (3, 5, 9) => f32::NAN,
                (4, ..) => power(random, -130..-126),
                (5, ..) => random.i16(..).into(),
                _ => normal(random),
            }
        });
        operands.check(&rig, &format!("{sizes:?}"));
    }
}

/// Lines and alphas of moderate sizes take a shorter way to the result.
#[test]
fn a_power_of_two_as_alpha_changes_only_exponents() {
    let rig = Rig::with(splitting());
    let sizes @ [m, n, k] = sized(&rig, PATHS[0]);
    for (exponent, alphas) in [(-47, [60, 61, 127]), (-49, [60, 61, 127]), (50, [-60, -61, -126])] {
        let operands = Operands::new(sizes, |random, _, _, _| normal(random) * 2f32.powi(exponent));
        let plain = operands.product(&rig, Precision::Split);
        let [a, b] = [&operands.a, &operands.b].map(|values| rig.stream.upload(values).unwrap());
        for alpha in alphas.map(|exponent| 2f32.powi(exponent)) {
            let mut c = rig.stream.alloc(m * n).unwrap();
            let [a, b] = [a.matrix(m, k).unwrap(), b.matrix(k, n).unwrap()];
            let gemm = Gemm::new(a, b, c.matrix_mut(m, n).unwrap()).scale(alpha, 0.0);
            gemm.precision(Precision::Split).run(&rig.stream).unwrap();
            assert_same(&rig.get(&c), &plain.iter().map(|x| x * alpha).collect::<Vec<_>>());
        }
    }
}
