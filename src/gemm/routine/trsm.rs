//! Triangular solves.
//!
//! The triangle is halved. One half's system is solved, a product takes its solution off the other
//! half's right-hand sides, and then that is solved. The vendor solves the blocks on the diagonal. No
//! block is inverted, so the residual is that of substitution, whatever the condition.

use std::fmt;
use std::panic::Location;

use super::submit::submit;
use super::{Routine, Steps, middle, volume};
use crate::backend::{Diagonal, Side, Solve, Triangle, View, Work};
use crate::config::Precision;
use crate::error::{Error, Result};
use crate::gemm::Real;
use crate::gemm::product::{Limit, Method};
use crate::memory::{Matrix, MatrixMut};
use crate::order::Mode;
use crate::process::entry::api;
use crate::stream::Stream;

/// The lines of a diagonal block.
const BLOCK: usize = 512;
/// With two blocks, products do half of the work.
const LEAST_ORDER: usize = 2 * BLOCK;
const LEAST_RIGHT_HAND_SIDES: usize = 256;
/// Of the order² × the right-hand sides. Below it the diagonal blocks take most of the time.
const LEAST_VOLUME: usize = 1 << 35;

/// Queues replacing `b` with the `x` that solves `a * x = alpha * b`, or `x * a = alpha * b` on the
/// right side. `a` is triangular, and only that triangle of it is read.
///
/// As in BLAS, nothing tests whether `a` is singular: a 0 on its diagonal gives infinities and NaNs. With
/// an alpha of 0, `b` becomes 0 and neither matrix is read. [`Trsm`] has the options.
///
/// ```
/// # use gpu_device_manager::{Config, GpuDeviceManager};
/// use gpu_device_manager::kernel::{self, Diagonal, Side, Triangle};
/// # let gpu = GpuDeviceManager::new(Config::default());
/// # let stream = gpu.device(0)?.default_stream()?;
/// let a = stream.upload(&[2.0, f32::NAN, 1.0, 4.0])?;
/// let mut b = stream.upload(&[6.0, 11.0])?;
/// let (a, x) = (a.matrix(2, 2)?, b.matrix_mut(2, 1)?);
/// kernel::trsm(&stream, Side::Left, Triangle::Lower, Diagonal::NonUnit, 1.0, a, x)?;
/// assert_eq!(*stream.download(&b)?.wait()?, [3.0, 2.0]);
/// # Ok::<(), gpu_device_manager::Error>(())
/// ```
#[track_caller]
pub fn trsm<T: Real>(
    stream: &Stream,
    side: Side,
    triangle: Triangle,
    diagonal: Diagonal,
    alpha: T,
    a: Matrix<'_, T>,
    b: MatrixMut<'_, T>,
) -> Result<()> {
    Trsm::new(side, triangle, diagonal, a, b).scale(alpha).run(stream)
}

/// [`trsm`] with options.
///
/// If `b` is a batch, `a` is a batch of the same count, or one matrix that is used for all.
#[must_use = "nothing is queued until `run`"]
pub struct Trsm<'a, T: Real> {
    side: Side,
    triangle: Triangle,
    diagonal: Diagonal,
    a: Matrix<'a, T>,
    b: MatrixMut<'a, T>,
    alpha: f64,
    method: Method,
}

impl<'a, T: Real> Trsm<'a, T> {
    /// The system with an alpha of 1.
    pub fn new(
        side: Side,
        triangle: Triangle,
        diagonal: Diagonal,
        a: Matrix<'a, T>,
        b: MatrixMut<'a, T>,
    ) -> Self {
        Self { side, triangle, diagonal, a, b, alpha: 1.0, method: Method::DEFAULT }
    }

    /// Sets alpha.
    pub fn scale(self, alpha: T) -> Self {
        Self { alpha: alpha.into(), ..self }
    }

    /// As [`Gemm::precision`](crate::kernel::Gemm::precision).
    pub fn precision(mut self, precision: Precision) -> Self {
        self.method.precision = Some(precision);
        self
    }

    /// As [`Gemm::without_fallback`](crate::kernel::Gemm::without_fallback).
    pub fn without_fallback(mut self) -> Self {
        self.method.may_fall_back = false;
        self
    }

    /// Queues the solve.
    #[track_caller]
    pub fn run(self, stream: &Stream) -> Result<()> {
        let place = Location::caller();
        api("trsm", || {
            self.problem().map_or(Ok(()), |problem| Err(Error::invalid(problem)))?;
            let accesses =
                [self.a.region.access(Mode::Read), self.b.region.access(Mode::ReadWrite)];
            let routine = self.call()?.map(|call| (call, self.method));
            submit(routine.as_slice(), T::TYPE, &format_args!("{self:?}"), &accesses, stream, place)
        })
    }

    fn problem(&self) -> Option<String> {
        let a = self.a.layout;
        let b = self.b.layout;
        let (side, order) = match self.side {
            Side::Left => ("left", b.shape().0),
            Side::Right => ("right", b.shape().1),
        };
        Some(if a.shape() != (order, order) {
            format!("a is {a}, but on the {side} of {b} it must be {order}×{order}")
        } else if a.batch != b.batch && a.batch != 1 {
            format!("batch counts differ: a has {}, b {}", a.batch, b.batch)
        } else if a.outer_batch != 1 || b.outer_batch != 1 {
            format!("it takes one level of batches, but a is {a} and b is {b}")
        } else {
            return self.method.problem(T::TYPE);
        })
    }

    /// `None` if `b` is empty.
    fn call(&self) -> Result<Option<Solve>> {
        let Self { side, triangle, diagonal, alpha, a, ref b, .. } = *self;
        if b.layout.is_empty() {
            return Ok(None);
        }
        Limit::REAL.check([a.layout.largest(), b.layout.largest()])?;
        let a = a.layout.view(a.region.address, T::TYPE, b.layout.batch);
        let b = b.layout.view(b.region.address, T::TYPE, b.layout.batch);
        Ok(Some(Solve { side, triangle, diagonal, alpha, a, b }))
    }
}

impl<T: Real> fmt::Debug for Trsm<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "trsm of {} by {} in {:?}", self.b.layout, self.a.layout, T::TYPE)
    }
}

impl Routine for Solve {
    fn has_products(&self) -> bool {
        self.alpha != 0.0
    }

    fn is_large(&self) -> bool {
        let View { rows: order, columns: sides, .. } = self.on_left().b;
        order >= LEAST_ORDER
            && sides >= LEAST_RIGHT_HAND_SIDES
            && volume([order, order, sides, 1]) >= LEAST_VOLUME
    }

    /// With an alpha of 0, cuBLAS still reads the matrices, and so keeps their NaNs.
    fn suits_vendor(&self) -> bool {
        self.has_products()
    }

    fn whole(&self) -> Work {
        Work::Trsm(if self.b.operand.transposed { self.t() } else { *self })
    }

    fn in_blocks(&self, steps: &mut Steps) {
        let solve @ Self { triangle, alpha, a, b, .. } = self.on_left();
        if !self.has_products() {
            // A product of no terms writes the zeros.
            return steps.multiply(0.0, View { columns: 0, ..a }, View { rows: 0, ..b }, 0.0, b);
        }
        let block = steps.block.unwrap_or(BLOCK);
        if a.rows <= block {
            return steps.push(self.whole());
        }
        let cut = middle(a.rows, block);
        let [first, second] = match triangle {
            Triangle::Lower => [0..cut, cut..a.rows],
            Triangle::Upper => [cut..a.rows, 0..cut],
        };
        let solved = b.row_range(&first);
        let rest = b.row_range(&second);
        Self { a: a.part(&first, &first), b: solved, ..solve }.in_blocks(steps);
        steps.multiply(-1.0, a.part(&second, &first), solved, alpha, rest);
        Self { a: a.part(&second, &second), b: rest, alpha: 1.0, ..solve }.in_blocks(steps);
    }
}
