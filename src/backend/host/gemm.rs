//! GEMM on the CPU, by the `matrixmultiply` crate.

use std::f64::consts::FRAC_2_PI;

use half::{bf16, f16};

use crate::backend::{
    Activation, Address, Bias, ElementType, GemmCall, GemmShape, Operand, Scalars,
};

/// A matrix in memory, with the steps to the next row and column.
#[derive(Clone, Copy)]
struct Strided<T> {
    first: *mut T,
    down: isize,
    across: isize,
}

impl<T> Strided<T> {
    fn of(address: Address, operand: Operand, index: usize) -> Self {
        let (down, across) = operand.steps();
        let first = (address as *mut T).wrapping_add(index * operand.batch_stride);
        Self { first, down: down as isize, across: across as isize }
    }

    fn dense(values: &mut [T], columns: usize) -> Self {
        Self { first: values.as_mut_ptr(), down: columns as isize, across: 1 }
    }

    fn at(&self, row: usize, column: usize) -> *mut T {
        self.first.wrapping_offset(row as isize * self.down + column as isize * self.across)
    }
}

trait Number: Copy {
    fn widen(self) -> f64;
    fn narrow(value: f64) -> Self;
}

/// A type that `matrixmultiply` sums in.
trait Sum: Number {
    unsafe fn product(shape: &GemmShape, scalars: [f64; 2], operands: [Strided<Self>; 3]);
}

macro_rules! number {
    ($($type:ty: $narrow:expr),*) => {$(
        impl Number for $type {
            fn widen(self) -> f64 {
                self.into()
            }

            fn narrow(value: f64) -> Self {
                $narrow(value)
            }
        }
    )*};
}
number!(f16: f16::from_f64, bf16: bf16::from_f64, f32: |value| value as f32, f64: |value| value);

macro_rules! sum {
    ($($type:ty: $gemm:path),*) => {$(
        impl Sum for $type {
            unsafe fn product(shape: &GemmShape, scalars: [f64; 2], [a, b, c]: [Strided<Self>; 3]) {
                let [alpha, beta] = scalars.map(Self::narrow);
                // SAFETY: the caller vouches for the operands. With beta 0, c is not read.
                unsafe {
                    $gemm(
                        shape.m, shape.k, shape.n, alpha, a.first, a.down, a.across, b.first, b.down,
                        b.across, beta, c.first, c.down, c.across,
                    );
                }
            }
        }
    )*};
}
sum!(f32: matrixmultiply::sgemm, f64: matrixmultiply::dgemm);

/// # Safety
/// Every address of `call` is valid for what it describes, and nothing else uses the result.
pub(super) unsafe fn run(call: &GemmCall) {
    // SAFETY: as above; the types are those that `element` names.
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
unsafe fn scalars<S: Number>(call: &GemmCall) -> [f64; 2] {
    match call.scalars {
        Scalars::Host { alpha, beta } => [alpha, beta],
        Scalars::Device { alpha, beta } => {
            // SAFETY: the caller vouches for the addresses.
            [alpha, beta].map(|at| unsafe { *(at as *const S) }.widen())
        }
    }
}

fn operands<T>(call: &GemmCall, index: usize) -> [Strided<T>; 3] {
    let GemmShape { a, b, c, .. } = call.shape;
    [(call.a, a), (call.b, b), (call.c, c)].map(|(at, operand)| Strided::of(at, operand, index))
}

unsafe fn in_place<T: Sum>(call: &GemmCall) {
    // SAFETY: the caller vouches for the operands, and every index is within the shape.
    unsafe {
        let (scalars, shape) = (scalars::<T>(call), call.shape);
        for index in 0..shape.batch {
            let operands = operands::<T>(call, index);
            T::product(&shape, scalars, operands);
            if shape.bias.is_some() || shape.activation.is_some() {
                finish(call, operands[2], operands[2]);
            }
        }
    }
}

/// Sums in `f32`, and rounds to `T` once.
unsafe fn widened<T: Number>(call: &GemmCall) {
    // SAFETY: the caller vouches for the operands, and every index is within the shape.
    unsafe {
        let (scalars, shape @ GemmShape { m, n, k, .. }) = (scalars::<f32>(call), call.shape);
        let widen = |matrix: Strided<T>, rows: usize, columns: usize| -> Vec<f32> {
            let entry = |at: usize| (*matrix.at(at / columns, at % columns)).widen() as f32;
            (0..rows * columns).map(entry).collect()
        };
        for index in 0..shape.batch {
            let [a, b, c] = operands::<T>(call, index);
            let (mut a, mut b, mut sums) = (widen(a, m, k), widen(b, k, n), widen(c, m, n));
            let sums = Strided::dense(&mut sums, n);
            let operands = [Strided::dense(&mut a, k), Strided::dense(&mut b, n), sums];
            f32::product(&shape, scalars, operands);
            finish(call, sums, c);
        }
    }
}

/// Stores each sum in `result`, after its bias and activation.
unsafe fn finish<S: Number, T: Number>(call: &GemmCall, sums: Strided<S>, result: Strided<T>) {
    let shape = &call.shape;
    for (row, column) in (0..shape.m).flat_map(|row| (0..shape.n).map(move |column| (row, column)))
    {
        // SAFETY: the caller vouches for the operands, and every index is within the shape.
        unsafe {
            let mut value = (*sums.at(row, column)).widen();
            if let Some(bias) = shape.bias {
                let index = if bias == Bias::PerRow { row } else { column };
                value += (*(call.bias as *const T).add(index)).widen();
            }
            *result.at(row, column) = T::narrow(activate(shape.activation, value));
        }
    }
}

fn activate(activation: Option<Activation>, x: f64) -> f64 {
    match activation {
        Some(Activation::Relu) if x < 0.0 => 0.0,
        Some(Activation::Gelu) => {
            0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh())
        }
        _ => x,
    }
}
