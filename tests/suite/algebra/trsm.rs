//! Triangular solves.

use fastrand::Rng;
use gpu_device_manager::kernel::{
    self, Complex64, Diagonal, Precision, Real, Side, Triangle, Trsm,
};
use gpu_device_manager::{Config, Result};

use super::operand::*;
use super::*;
use crate::common::*;
use crate::reference::Place;

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The batch count, the order, and the count of right-hand sides.
    sizes: Index,
    places: [Place; 2],
    side: Side,
    triangle: Triangle,
    diagonal: Diagonal,
    alpha: f64,
}

impl Case {
    fn random(random: &mut Rng) -> Self {
        Self {
            sizes: [batch(random), size(random), size(random)],
            places: [input_place(random), output_place(random)],
            side: random.choice([Side::Left, Side::Right]).unwrap(),
            triangle: random.choice(TRIANGLES).unwrap(),
            diagonal: random.choice([Diagonal::Unit, Diagonal::NonUnit]).unwrap(),
            alpha: random.choice([1.0, -2.5]).unwrap(),
        }
    }

    /// Turns an index of the system with `a` on the left into one of the operands, and back.
    fn turn(&self, [matrix, row, column]: Index) -> Index {
        if self.side == Side::Left { [matrix, row, column] } else { [matrix, column, row] }
    }

    /// `a` with these entries, and with NaNs where it must not be read.
    fn triangular<T: Entry>(&self, mut entry: impl FnMut(usize, usize) -> f64) -> Dense<T> {
        let [batch, order, _] = self.sizes;
        Dense::new(self.places[0], [batch, order, order], |[_, row, column]| {
            let is_implied = row == column && self.diagonal == Diagonal::Unit;
            let is_read = is_in(self.triangle, row, column) && !is_implied && self.alpha != 0.0;
            if is_read { entry(row, column).into() } else { NAN }
        })
    }

    /// A matrix of a small condition number.
    fn dominant<T: Entry>(&self) -> Dense<T> {
        let mut random = Rng::with_seed(2);
        let order = self.sizes[1] as f64;
        self.triangular(|row, column| {
            if row == column { 1.0 + random.f64() } else { (random.f64() - 0.5) / order.sqrt() }
        })
    }

    fn right_hand_sides<T: Entry>(&self) -> Dense<T> {
        let mut random = Rng::with_seed(3);
        let entry = |_| if self.alpha == 0.0 { NAN } else { uniform(&mut random) };
        Dense::new(self.places[1], self.turn(self.sizes), entry)
    }

    fn solve<T: Entry + Real>(
        &self,
        rig: &Rig,
        [a, b]: [&Dense<T>; 2],
        precision: Precision,
    ) -> Result<Dense<T>> {
        let mut queued = Ok(());
        let x = b.written(
            &rig.stream,
            |_| true,
            |b| {
                queued = a.read(&a.upload(&rig.stream), |a| {
                    let solve = Trsm::new(self.side, self.triangle, self.diagonal, a, b);
                    let solve = solve.scale(T::of(self.alpha.into()));
                    solve.precision(precision).without_fallback().run(&rig.stream)
                });
            },
        );
        queued.map(|()| x)
    }

    /// One entry of `a * x - alpha * b`, by its index in the system with `a` on the left.
    fn residual<T: Entry>(
        &self,
        [a, b, x]: [&Dense<T>; 3],
        index @ [matrix, row, side]: Index,
    ) -> Sum {
        let terms = (0..self.sizes[1]).filter_map(|at| {
            let index @ [_, a_row, a_column] = self.turn([matrix, row, at]);
            let is_implied = at == row && self.diagonal == Diagonal::Unit;
            is_in(self.triangle, a_row, a_column).then(|| {
                x.at(self.turn([matrix, at, side]))
                    * if is_implied { Complex64::ONE } else { a.at(index) }
            })
        });
        Sum::default()
            .plus(Complex64::ONE, terms)
            .plus((-self.alpha).into(), [b.at(self.turn(index))])
    }

    fn check<T: Entry + Real>(&self, rig: &Rig, precision: Precision) -> Result<()> {
        let a = self.dominant::<T>();
        let b = self.right_hand_sides();
        let x = self.solve(rig, [&a, &b], precision)?;
        for index in sample(self.sizes) {
            let residual = self.residual([&a, &b, &x], index);
            residual.assert_near::<T>(Complex64::ZERO, format_args!("{index:?} of {self:?}"));
        }
        Ok(())
    }
}

#[test]
fn every_side_triangle_diagonal_and_layout_is_right_whole_and_in_blocks() {
    let rig = in_blocks(BLOCK);
    let mut random = Rng::with_seed(45);
    for bits in (0..32).chain(0..32) {
        let bit = |at: usize| bits >> at & 1;
        let mut case = Case {
            side: [Side::Left, Side::Right][bit(0)],
            triangle: TRIANGLES[bit(1)],
            diagonal: [Diagonal::Unit, Diagonal::NonUnit][bit(2)],
            ..Case::random(&mut random)
        };
        case.places[0].transposed = bit(3) == 1;
        case.places[1].transposed = bit(4) == 1;
        case.check::<f32>(&rig, Precision::Full).unwrap();
        case.check::<f64>(&rig, Precision::Full).unwrap();
        case.sizes[1] += BLOCK;
        case.check::<f32>(&rig, Precision::Split).unwrap();
    }
}

#[test]
fn a_batch_of_many_small_systems_is_right() {
    let case = Case { sizes: [33_000, 2, 1], ..Case::random(&mut Rng::with_seed(46)) };
    let rig = Rig::new();
    let [a, b] = [case.dominant::<f32>(), case.right_hand_sides()];
    let x = case.solve(&rig, [&a, &b], Precision::Full).unwrap();
    for index in indices(case.sizes) {
        case.residual([&a, &b, &x], index)
            .assert_near::<f32>(Complex64::ZERO, format_args!("{index:?}"));
    }
}

#[test]
fn an_alpha_of_0_gives_zeros_and_an_empty_result_is_left_alone() {
    fn assert_zeros<T: Entry + Real>(rig: &Rig, case: Case) {
        let operands = [&case.dominant::<T>(), &case.right_hand_sides()];
        let x = case.solve(rig, operands, Precision::Full).unwrap();
        assert!(indices(case.turn(case.sizes)).all(|at| x.at(at) == Complex64::ZERO), "{case:?}");
    }
    let rig = in_blocks(BLOCK);
    let mut random = Rng::with_seed(47);
    for round in 0..18 {
        let mut case = Case { alpha: 0.0, ..Case::random(&mut random) };
        assert_zeros::<f32>(&rig, case);
        // So many systems would go to the vendor's batched solve.
        assert_zeros::<f64>(&rig, Case { sizes: [9, case.sizes[1], case.sizes[2]], ..case });
        assert_fails(
            case.check::<f32>(&rig, Precision::Split),
            "alpha or the inner dimension is 0",
        );
        case.sizes[round % 3] = 0;
        case.check::<f32>(&rig, Precision::Split).unwrap();
    }
}

#[test]
fn a_singular_matrix_spoils_only_the_unknowns_from_its_zero_on() {
    let rig = in_blocks(64);
    let plain = Case::random(&mut Rng::with_seed(48));
    let case = Case {
        sizes: [1, 300, 3],
        side: Side::Left,
        triangle: Triangle::Lower,
        diagonal: Diagonal::NonUnit,
        ..plain
    };
    let regular = case.dominant::<f32>();
    let a = case.triangular(|row, column| {
        if [row, column] == [256; 2] { 0.0 } else { regular.at([0, row, column]).re }
    });
    let b = case.right_hand_sides::<f32>();
    for precision in [Precision::Full, Precision::Split] {
        let x = case.solve(&rig, [&a, &b], precision).unwrap();
        for index in indices(case.sizes) {
            if index[1] < 256 {
                case.residual([&a, &b, &x], index)
                    .assert_near::<f32>(Complex64::ZERO, format_args!("{index:?}"));
            } else {
                assert!(!x.at(index).is_finite(), "{index:?} in {precision:?}");
            }
        }
    }
}

/// Solves large systems whose entries `matrix` gives, from the order and each of `parameters`. `check`
/// gets the residuals in full and in split precision, each as a share of |a|·|x| + |b|.
fn compare_residuals<F: FnMut(usize, usize) -> f64>(
    parameters: &[f64],
    matrix: impl Fn(usize, f64) -> F,
    check: impl Fn([f64; 2]) -> bool,
) {
    // The second setting has a Hopper GPU split products even where that is slower.
    for is_portable in [false, true] {
        let rig = Rig::with(Config::default().split_block(128).split_portable(is_portable));
        let [order, sides] = if rig.is_host() { [400, 8] } else { [1100, 512] };
        let mut random = Rng::with_seed(49 + u64::from(is_portable));
        for &parameter in parameters {
            let case = Case {
                sizes: [1, order, sides],
                diagonal: Diagonal::NonUnit,
                ..Case::random(&mut random)
            };
            let a = case.triangular::<f32>(matrix(order, parameter));
            let b = case.right_hand_sides();
            let residuals = [Precision::Full, Precision::Split].map(|precision| {
                let x = case.solve(&rig, [&a, &b], precision).unwrap();
                Sum::relative_norm(indices([1, order, 8]).map(|at| case.residual([&a, &b, &x], at)))
            });
            assert!(check(residuals), "{residuals:?} at {parameter}: {case:?}");
        }
    }
}

/// The condition number of a random triangle grows exponentially with the variance of its entries.
/// These have about 10², 10⁴ and 10⁷.
#[test]
fn residuals_are_within_twice_the_vendors_at_any_condition() {
    let matrix = |order: usize, variance: f64| {
        let mut random = Rng::with_seed(4);
        let width = (12.0 * variance / order as f64).sqrt();
        move |row, column| if row == column { 1.0 } else { width * (random.f64() - 0.5) }
    };
    compare_residuals(&[4.0, 14.0, 26.0], matrix, |[vendors, ours]| ours <= 2.0 * vendors);
}

/// The matrices sum a series `power` times over, where that is no whole number. Neighbouring terms
/// cancel, so full precision's sums stay small and hardly round, while splitting rounds each term.
#[test]
fn residuals_of_systems_whose_terms_cancel_are_within_one_rounding() {
    let matrix = |order: usize, condition: f64| {
        let power = condition.ln() / (order as f64).ln();
        let mut series = vec![1.0];
        for at in 1..order {
            series.push(series[at - 1] * (at as f64 - 1.0 + power) / at as f64);
        }
        move |row: usize, column| series[row.abs_diff(column)]
    };
    compare_residuals(&[1e4, 1e7], matrix, |[_, ours]| ours <= f64::from(f32::EPSILON) / 2.0);
}

#[test]
fn bad_operands_and_small_sizes_are_refused_and_nothing_is_queued() {
    let rig = Rig::new();
    let x = rig.filled(12, 2.0f32);
    let mut y = rig.filled(6, 7.0f32);
    let a = x.matrix(2, 2).unwrap();
    let mut run = |side, a| {
        kernel::trsm(
            &rig.stream,
            side,
            Triangle::Lower,
            Diagonal::NonUnit,
            1.0,
            a,
            y.matrix_mut(2, 3)?,
        )
    };
    assert_fails(run(Side::Right, a), "trsm: a is 2×2, but on the right of 2×3 it must be 3×3");
    assert_fails(run(Side::Left, x.matrix(2, 3).unwrap()), "a is 2×3, but on the left");
    assert_fails(run(Side::Left, a.batched(2, 4).unwrap()), "batch counts differ: a has 2, b 1");
    let small =
        Trsm::new(Side::Left, Triangle::Lower, Diagonal::NonUnit, a, y.matrix_mut(2, 3).unwrap());
    assert_fails(small.precision(Precision::Split).without_fallback().run(&rig.stream), "so small");
    assert_all(&rig.get(&y), 7.0);
}

#[ignore = "needs an NVIDIA GPU"]
#[test]
fn large_systems_are_split() {
    let rig = Rig::new();
    let case = Case { sizes: [1, 3301, 3200], ..Case::random(&mut Rng::with_seed(50)) };
    split_if_able(&rig, |precision| case.check::<f32>(&rig, precision));
}
