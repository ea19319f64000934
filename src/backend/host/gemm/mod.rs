//! GEMM on the CPU, by the `matrixmultiply` crate. That has no 16-bit types, so those are converted
//! to `f32` in [`tiles`].

mod strided;
mod tiles;

use std::f64::consts::FRAC_2_PI;
use std::slice;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::backend::{Activation, Bias, ElementType, GemmCall, GemmShape, Scalars};
use strided::{Strided, pieces};
use tiles::Tiles;

/// A type that `matrixmultiply` sums in.
trait Number: Copy + Into<f64> {
    fn narrow(value: f64) -> Self;

    /// `c = alpha * a * b + beta * c`, where `a` is m×k and `b` is k×n. With beta 0, `c` is not read.
    unsafe fn product(mkn: [usize; 3], scalars: [Self; 2], operands: [Strided<Self>; 3]);
}

macro_rules! number {
    ($($type:ty: $gemm:path),*) => {$(
        impl Number for $type {
            fn narrow(value: f64) -> Self {
                value as Self
            }

            unsafe fn product(
                [m, k, n]: [usize; 3],
                [alpha, beta]: [Self; 2],
                [a, b, c]: [Strided<Self>; 3],
            ) {
                // SAFETY: the caller vouches for the operands.
                unsafe {
                    $gemm(
                        m, k, n, alpha, a.first, a.down, a.across, b.first, b.down, b.across, beta,
                        c.first, c.down, c.across,
                    );
                }
            }
        }
    )*};
}
number!(f32: matrixmultiply::sgemm, f64: matrixmultiply::dgemm);

/// # Safety
/// Every address of `call` is valid for what it describes, and nothing else uses the result.
pub(super) unsafe fn run(call: &GemmCall) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        /// The same code, inlined and so compiled for wider vectors.
        #[target_feature(enable = "avx2,f16c")]
        unsafe fn with_avx2(call: &GemmCall) {
            // SAFETY: as above.
            unsafe { by_element(call) }
        }
        // SAFETY: as above, and the CPU has these features.
        return unsafe { with_avx2(call) };
    }
    // SAFETY: as above.
    unsafe { by_element(call) }
}

#[inline(always)]
unsafe fn by_element(call: &GemmCall) {
    // SAFETY: the caller vouches for the operands; the types are those that `element` names.
    unsafe {
        match call.shape.element {
            ElementType::F32 => in_place::<f32>(call),
            ElementType::F64 => in_place::<f64>(call),
            ElementType::F16 => widened::<f16>(call),
            ElementType::Bf16 => widened::<bf16>(call),
            other => unreachable!("a product of {other:?}"),
        }
    }
}

/// Alpha and beta.
unsafe fn scalars<T: Number>(call: &GemmCall) -> [T; 2] {
    match call.scalars {
        Scalars::Host { alpha, beta } => [alpha, beta].map(T::narrow),
        // SAFETY: the caller vouches for the addresses.
        Scalars::Device { alpha, beta } => [alpha, beta].map(|at| unsafe { *(at as *const T) }),
    }
}

/// `a`, `b` and `c` of each product in the batch.
fn operands<T: Copy>(call: &GemmCall) -> impl Iterator<Item = [Strided<T>; 3]> {
    let GemmShape { a, b, c, batch, .. } = call.shape;
    let operands = [(call.a, a), (call.b, b), (call.c, c)];
    (0..batch).map(move |index| operands.map(|(at, operand)| Strided::of(at, operand, index)))
}

#[inline(always)]
unsafe fn in_place<T: Number>(call: &GemmCall) {
    let GemmShape { m, n, k, bias, activation, .. } = call.shape;
    let bias = bias.map(|bias| Strided::bias(call.bias as *mut T, bias));
    for [a, b, c] in operands(call) {
        // SAFETY: the caller vouches for the operands, and the result is row-major.
        unsafe {
            T::product([m, k, n], scalars(call), [a, b, c]);
            for row in 0..m {
                let sums = slice::from_raw_parts_mut(c.at(row, 0), n);
                finish(sums, bias.map(|bias| bias.starting_at(row, 0)), activation);
            }
        }
    }
}

/// Keeps the sums in `f32` through the bias and the activation, and rounds them to `T` once.
#[inline(always)]
unsafe fn widened<T: Copy>(call: &GemmCall)
where
    [T]: HalfFloatSliceExt,
{
    let GemmShape { m, n, k, bias, activation, .. } = call.shape;
    let (mut tiles, mut biases, mut line) = (Tiles::default(), Vec::new(), Vec::new());
    let side = tiles::side(m, n);
    // SAFETY: the caller vouches for the operands, every tile is within them, and the result is
    // row-major.
    unsafe {
        let [alpha, beta] = scalars::<f32>(call);
        // An empty product adds nothing, even if alpha is not finite.
        let alpha = if k == 0 { 0.0 } else { alpha };
        let bias = bias.map(|bias| {
            let (rows, columns) = if bias == Bias::PerRow { (m, 1) } else { (1, n) };
            let vector = Strided::bias(call.bias as *mut T, bias).widen(rows, columns, &mut biases);
            Strided::bias(vector.first, bias)
        });
        for [a, b, c] in operands::<T>(call) {
            for (top, rows) in pieces(m, side) {
                for (left, columns) in pieces(n, side) {
                    let (a, b) = (a.starting_at(top, 0), b.starting_at(0, left));
                    let sums = tiles.product(a, b, [rows, k, columns]);
                    line.resize(columns, 0.0);
                    for row in 0..rows {
                        let c = slice::from_raw_parts_mut(c.at(top + row, left), columns);
                        if beta != 0.0 {
                            c.convert_to_f32_slice(&mut line);
                        }
                        for (column, value) in line.iter_mut().enumerate() {
                            let sum = alpha * *sums.at(row, column);
                            *value = if beta == 0.0 { sum } else { sum + beta * *value };
                        }
                        let bias = bias.map(|bias| bias.starting_at(top + row, left));
                        finish(&mut line, bias, activation);
                        c.convert_from_f32_slice(&line);
                    }
                }
            }
        }
    }
}

/// Adds the first row of `bias` to a row of sums, and applies the activation.
#[inline(always)]
unsafe fn finish<T: Number>(
    sums: &mut [T],
    bias: Option<Strided<T>>,
    activation: Option<Activation>,
) {
    if let Some(bias) = bias {
        for (column, sum) in sums.iter_mut().enumerate() {
            // SAFETY: the caller vouches that the bias is as wide as the sums.
            *sum = T::narrow((*sum).into() + unsafe { *bias.at(0, column) }.into());
        }
    }
    match activation {
        Some(Activation::Relu) => apply(sums, |x| if x < 0.0 { 0.0 } else { x }),
        Some(Activation::Gelu) => apply(sums, |x| {
            0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh())
        }),
        None => {}
    }
}

#[inline(always)]
fn apply<T: Number>(values: &mut [T], function: impl Fn(f64) -> f64) {
    for value in values {
        *value = T::narrow(function((*value).into()));
    }
}
