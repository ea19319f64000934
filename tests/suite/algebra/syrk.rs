//! Symmetric updates.

use fastrand::Rng;
use gpu_device_manager::Result;
use gpu_device_manager::kernel::{self, Precision, Real, Syrk, Triangle};

use super::operand::*;
use super::*;
use crate::common::*;
use crate::reference::Place;

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The batch count, n and k.
    sizes: Index,
    places: [Place; 3],
    triangle: Triangle,
    is_rank_2k: bool,
    alpha: f64,
    beta: f64,
}

impl Case {
    fn random(random: &mut Rng) -> Self {
        Self {
            sizes: [batch(random), size(random), size(random)],
            places: [input_place(random), input_place(random), output_place(random)],
            triangle: random.choice(TRIANGLES).unwrap(),
            is_rank_2k: random.bool(),
            alpha: random.choice([1.0, -1.0, 0.375]).unwrap(),
            beta: random.choice([0.0, 1.0, -2.5]).unwrap(),
        }
    }

    /// What a factor of 0 leaves out is all NaNs. So is every other row of the other triangle, where the
    /// rest has numbers, which show a write that a NaN would hide.
    fn check<T: Entry + Real>(&self, rig: &Rig, precision: Precision) -> Result<()> {
        let Self { sizes: [batch, n, k], triangle, .. } = *self;
        let is_written = |[_, row, column]: Index| is_in(triangle, row, column);
        let mut random = Rng::with_seed(3);
        let mut draw = |is_read: bool| if is_read { uniform(&mut random) } else { NAN };
        let [a, b] = [0, 1]
            .map(|at| Dense::<T>::new(self.places[at], self.sizes, |_| draw(self.alpha != 0.0)));
        let c = Dense::<T>::new(self.places[2], [batch, n, n], |at| {
            draw(if is_written(at) { self.beta != 0.0 } else { at[1] % 2 == 0 })
        });
        let mut queued = Ok(());
        let result = c.written(&rig.stream, is_written, |c| {
            queued = a.read(&a.upload(&rig.stream), |a| {
                b.read(&b.upload(&rig.stream), |b| {
                    let update = match self.is_rank_2k {
                        true => Syrk::rank_2k(triangle, a, b, c),
                        false => Syrk::new(triangle, a, c),
                    };
                    let update = update.scale(T::of(self.alpha.into()), T::of(self.beta.into()));
                    update.precision(precision).without_fallback().run(&rig.stream)
                })
            });
        });
        queued?;
        let pairs = if self.is_rank_2k { &[[&a, &b], [&b, &a]][..] } else { &[[&a, &a]] };
        for index @ [matrix, row, column] in
            sample([batch, n, n]).into_iter().filter(|&at| is_written(at))
        {
            let mut sum = Sum::default().plus(self.beta.into(), [c.at(index)]);
            for [left, right] in pairs {
                let term = |at| left.at([matrix, row, at]) * right.at([matrix, column, at]);
                sum = sum.plus(self.alpha.into(), (0..k).map(term));
            }
            sum.assert_near::<T>(result.at(index), format_args!("{index:?} of {self:?}"));
        }
        Ok(())
    }
}

#[test]
fn every_layout_triangle_and_batch_is_right_whole_and_in_blocks() {
    let mut random = Rng::with_seed(35);
    for lines in [0, BLOCK] {
        let rig = in_blocks(lines);
        for _ in 0..60 {
            let case = Case::random(&mut random);
            let precision = if lines == 0 { Precision::Full } else { Precision::Split };
            case.check::<f32>(&rig, precision).unwrap();
            case.check::<f64>(&rig, Precision::Full).unwrap();
        }
    }
}

#[test]
fn orders_of_several_tiles_are_right() {
    let rig = in_blocks(70);
    let mut random = Rng::with_seed(36);
    for precision in [Precision::Full, Precision::Split].repeat(4) {
        Case { sizes: [1, 141, 5], ..Case::random(&mut random) }
            .check::<f32>(&rig, precision)
            .unwrap();
    }
}

#[test]
fn an_alpha_or_a_depth_of_0_only_scales_and_an_empty_result_is_left_alone() {
    let rig = in_blocks(BLOCK);
    let mut random = Rng::with_seed(37);
    for round in 0..48 {
        let mut case = Case::random(&mut random);
        match round % 4 {
            3 => case.alpha = 0.0,
            at => case.sizes[at] = 0,
        }
        case.check::<f32>(&rig, Precision::Full).unwrap();
        if round % 4 >= 2 {
            assert_fails(case.check::<f32>(&rig, Precision::Split), "inner dimension is 0");
        }
    }
}

#[test]
fn a_nan_reaches_only_its_row_and_column_and_a_new_buffer_keeps_its_zeros() {
    let rig = in_blocks(BLOCK);
    let n = 19;
    let mut values = vec![1.0f32; n * 3];
    values[9 * 3] = f32::NAN;
    let a = rig.stream.upload(&values).unwrap();
    for precision in [Precision::Full, Precision::Split] {
        drop(rig.filled(n * n, 7.0f32));
        let mut c = rig.stream.alloc(n * n).unwrap();
        let update =
            Syrk::new(Triangle::Upper, a.matrix(n, 3).unwrap(), c.matrix_mut(n, n).unwrap());
        update.precision(precision).without_fallback().run(&rig.stream).unwrap();
        for ([_, row, column], actual) in indices([1, n, n]).zip(rig.get(&c)) {
            match (row <= column, row == 9 || column == 9) {
                (true, true) => assert!(actual.is_nan()),
                (is_written, _) => assert_eq!(actual, if is_written { 3.0 } else { 0.0 }),
            }
        }
    }
}

#[test]
fn bad_operands_and_small_sizes_are_refused_and_nothing_is_queued() {
    let rig = Rig::new();
    let x = rig.filled(12, 1.0f32);
    let mut y = rig.filled(12, 7.0f32);
    let a = x.matrix(2, 3).unwrap();
    let mut run =
        |a, b, n| kernel::syr2k(&rig.stream, Triangle::Lower, 1.0, a, b, 0.0, y.matrix_mut(n, n)?);
    assert_fails(run(a, a, 3), "syr2k: c is 3×3, but the product of 2×3 and its transpose is 2×2");
    assert_fails(run(a, a.t(), 2), "shapes differ: a is 2×3, b is 3×2 (transposed)");
    assert_fails(run(a, a.batched(2, 6).unwrap(), 2), "batch counts differ: an input has 2, c 1");
    let small = Syrk::new(Triangle::Lower, a, y.matrix_mut(2, 2).unwrap());
    assert_fails(small.precision(Precision::Split).without_fallback().run(&rig.stream), "so small");
    assert_all(&rig.get(&y), 7.0);
}

#[ignore = "needs an NVIDIA GPU"]
#[test]
fn large_updates_are_split() {
    let rig = Rig::new();
    let mut random = Rng::with_seed(38);
    for (triangle, is_rank_2k) in TRIANGLES.into_iter().zip([false, true]) {
        let case =
            Case { sizes: [1, 1603, 1100], triangle, is_rank_2k, ..Case::random(&mut random) };
        split_if_able(&rig, |precision| case.check::<f32>(&rig, precision));
    }
}
