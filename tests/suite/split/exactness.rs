//! What is exact in full precision is exact in split precision.

use fastrand::Rng;
use gpu_device_manager::kernel::Precision;

use super::operands::{Operands, normal};
use super::{on_every_path, splitting};
use crate::common::{Rig, assert_same};

/// For each line, the one entry that it may have, with its place along k.
type Selection = fn(line: usize, k: usize) -> Option<(usize, f32)>;

const SELECTIONS: [Selection; 4] = [
    |line, k| (line < k).then_some((line, 1.0)),
    |line, k| Some(((line * 7919 + 5) % k, if line % 3 == 0 { -1.0 } else { 1.0 })),
    // One-hot lines, of which most take the same few entries.
    |line, k| (line % 5 > 0).then_some((k - 1 - line * line % 7, 1.0)),
    |line, k| Some((line % k, [0.25, -8.0][line % 2])),
];

#[test]
fn a_selection_changes_no_bit() {
    let values: [fn(&mut Rng) -> f32; 3] = [
        normal,
        |random| random.i32(-(1 << 24)..1 << 24) as f32,
        |random| normal(random) * 2f32.powi(random.i32(-50..50)),
    ];
    let mut round = 0;
    on_every_path(|rig, sizes @ [m, n, k]| {
        for side in 0..2 {
            round += 1;
            let selection = SELECTIONS[(round + round / 4) % 4];
            let operands = Operands::new(sizes, |random, operand, line, at| {
                match (operand == side).then(|| selection(line, k)) {
                    None => values[round % 3](random),
                    Some(Some((chosen, factor))) if chosen == at => factor,
                    Some(_) => 0.0,
                }
            });
            let entry = |at: usize| {
                let [row, column] = [at / n, at % n];
                selection([row, column][side], k).map_or(0.0, |(chosen, _)| {
                    operands.a[row * k + chosen] * operands.b[chosen * n + column]
                })
            };
            let expected: Vec<_> = (0..m * n).map(entry).collect();
            assert_same(&operands.product(rig, Precision::Split), &expected);
        }
    });
}

/// All entries are 1, 0 or -1, but for a pair that makes up nearly all that a sum may have.
fn check_integers(rig: &Rig, sizes @ [_, _, k]: [usize; 3], large: [i32; 2], place: usize) {
    let room = (1 << 24) - 1 - large[0] * large[1];
    let others = (room as usize).min(k - 1);
    let operands = Operands::new(sizes, |random, operand, _, at| match (at + k - place) % k {
        0 => (large[operand] - 2 * random.i32(0..=large[operand] / 64)) as f32,
        after if after <= others => random.i8(-1..=1).into(),
        _ => 0.0,
    });
    let exact = rig.get(&operands.queue(&rig.stream, f64::from, None));
    let expected: Vec<_> = exact.iter().map(|&sum| sum as f32).collect();
    assert_same(&operands.product(rig, Precision::Split), &expected);
}

#[test]
fn integers_are_exact_while_their_terms_sum_to_less_than_2_to_the_24() {
    // lo·lo, a third part of either operand, and a hi that is rounded up to 2^24 with few bits in the other.
    let pairs = [[4095, 4095], [(1 << 24) - 99, 1], [1, (1 << 24) - 99], [8191, 2048]];
    let mut round = 0;
    on_every_path(|rig, sizes @ [_, _, k]| {
        for place in [0, k - 1] {
            round += 1;
            check_integers(rig, sizes, pairs[(round + round / 4) % 4], place);
        }
    });
}

/// The persistent product keeps the narrow operand's parts from tile to tile, and no longer sees its entries. Their
/// low bits come last along k, and matter only for every third tile.
#[test]
fn tiles_are_exact_beside_others_that_need_not_be() {
    let rig = Rig::with(splitting());
    let is_exact = |row: usize| row / 128 % 3 == 2;
    for (k, has_integers) in [(64, false), (64, true), (128, false), (128, true)] {
        let sizes @ [m, n, _] = [if rig.is_host() { 400 } else { 100_003 }, 64, k];
        let operands = Operands::new(sizes, |random, operand, line, at| match (operand, k - at) {
            (0, _) if !is_exact(line) => normal(random),
            (_, 1) if has_integers => (4095 - 2 * random.i32(0..64)) as f32,
            (0, from_end) => f32::from(from_end == 1),
            (_, 1) => normal(random),
            _ if has_integers => 3.0,
            _ => 0.375,
        });
        let found = operands.product(&rig, Precision::Split);
        for row in (0..m).filter(|&row| is_exact(row)) {
            let last = &operands.b[(k - 1) * n..];
            let expected: Vec<_> = last.iter().map(|b| operands.a[row * k + k - 1] * b).collect();
            assert_same(&found[row * n..][..n], &expected);
        }
    }
}
