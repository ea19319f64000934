//! Symmetric updates of one triangle.
//!
//! The triangle is halved until its diagonal is a row of square blocks. Each rectangle that this leaves
//! is a product straight into `c`. The diagonal blocks are computed whole, as one batch in scratch
//! memory, and their triangles are then added to `c`. So nothing touches the other triangle.

use std::fmt;
use std::ops::Range;
use std::panic::Location;

use smallvec::SmallVec;

use super::submit::submit;
use super::{MOST_SCRATCH, PRODUCT_SPARE, Routine, Steps, middle, padded, volume};
use crate::backend::{Merge, RankUpdate, Triangle, View, Work, ranges};
use crate::config::Precision;
use crate::error::{Error, Result};
use crate::gemm::Real;
use crate::gemm::product::{Limit, Method};
use crate::memory::{Matrix, MatrixMut};
use crate::order::{Access, Mode};
use crate::process::entry::api;
use crate::stream::Stream;

const LEAST_ORDER: usize = 256;
/// Of n² × k × batch. The vendor takes about as long for this as several launches do.
const LEAST_VOLUME: usize = 1 << 31;
/// What splitting saves on so much of k goes on its passes over `c`. The rest of k pays for the launches.
const UNPAID_DEPTH: usize = 96;
/// Of n² × that rest × batch.
const LEAST_PAID_VOLUME: usize = 1 << 32;
/// Of n × that rest. It suffices too, as a lower order has fewer launches and the vendor is slower on it.
const LEAST_PAID_AREA: usize = 3 << 19;
/// The lines of a diagonal block, and twice as many from an order of eight such blocks.
const BLOCK: usize = 512;
/// The most memory for the sums of diagonal blocks.
const MOST_SUMS: usize = 64 << 20;
/// The vendor has no call for batches. Up to this many matrices get a call each.
const FEW_MATRICES: usize = 8;

/// Queues `c = alpha * a * aᵀ + beta * c` in one triangle of `c`. The other one is neither read nor written.
///
/// For `aᵀ * a`, pass `a.t()`. The rules of [`sgemm`](crate::kernel::sgemm) hold, and [`Syrk`] has the options.
///
/// ```
/// # use gpu_device_manager::{Config, GpuDeviceManager};
/// use gpu_device_manager::kernel::{self, Triangle};
/// # let gpu = GpuDeviceManager::new(Config::default());
/// # let stream = gpu.device(0)?.default_stream()?;
/// let a = stream.upload(&[1.0f32, 2.0, 3.0, 4.0])?;
/// let mut c = stream.upload(&[-1.0; 4])?;
/// kernel::syrk(&stream, Triangle::Lower, 1.0, a.matrix(2, 2)?, 0.0, c.matrix_mut(2, 2)?)?;
/// assert_eq!(*stream.download(&c)?.wait()?, [5.0, -1.0, 11.0, 25.0]);
/// # Ok::<(), gpu_device_manager::Error>(())
/// ```
#[track_caller]
pub fn syrk<T: Real>(
    stream: &Stream,
    triangle: Triangle,
    alpha: T,
    a: Matrix<'_, T>,
    beta: T,
    c: MatrixMut<'_, T>,
) -> Result<()> {
    Syrk::new(triangle, a, c).scale(alpha, beta).run(stream)
}

/// Like [`syrk`], for `c = alpha * (a * bᵀ + b * aᵀ) + beta * c`.
#[track_caller]
pub fn syr2k<T: Real>(
    stream: &Stream,
    triangle: Triangle,
    alpha: T,
    a: Matrix<'_, T>,
    b: Matrix<'_, T>,
    beta: T,
    c: MatrixMut<'_, T>,
) -> Result<()> {
    Syrk::rank_2k(triangle, a, b, c).scale(alpha, beta).run(stream)
}

/// [`syrk`] or [`syr2k`] with options.
///
/// If `c` is a batch, each input is a batch of the same count, or one matrix that is used for all.
#[must_use = "nothing is queued until `run`"]
pub struct Syrk<'a, T: Real> {
    triangle: Triangle,
    a: Matrix<'a, T>,
    b: Option<Matrix<'a, T>>,
    c: MatrixMut<'a, T>,
    alpha: f64,
    beta: f64,
    method: Method,
}

impl<'a, T: Real> Syrk<'a, T> {
    /// `c = a * aᵀ` in one triangle.
    pub fn new(triangle: Triangle, a: Matrix<'a, T>, c: MatrixMut<'a, T>) -> Self {
        Self { triangle, a, b: None, c, alpha: 1.0, beta: 0.0, method: Method::DEFAULT }
    }

    /// `c = a * bᵀ + b * aᵀ` in one triangle.
    pub fn rank_2k(
        triangle: Triangle,
        a: Matrix<'a, T>,
        b: Matrix<'a, T>,
        c: MatrixMut<'a, T>,
    ) -> Self {
        Self { b: Some(b), ..Self::new(triangle, a, c) }
    }

    /// Sets alpha and beta.
    pub fn scale(self, alpha: T, beta: T) -> Self {
        Self { alpha: alpha.into(), beta: beta.into(), ..self }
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

    /// Queues the update.
    #[track_caller]
    pub fn run(self, stream: &Stream) -> Result<()> {
        let place = Location::caller();
        api(self.name(), || {
            self.problem().map_or(Ok(()), |problem| Err(Error::invalid(problem)))?;
            let mut accesses: SmallVec<[Access<'_>; 3]> =
                self.inputs().map(|input| input.region.access(Mode::Read)).collect();
            // The other triangle keeps its values, whatever beta is.
            accesses.push(self.c.region.access(Mode::ReadWrite));
            let routine = self.call()?.map(|call| (call, self.method));
            submit(routine.as_slice(), T::TYPE, &format_args!("{self:?}"), &accesses, stream, place)
        })
    }

    fn name(&self) -> &'static str {
        if self.b.is_some() { "syr2k" } else { "syrk" }
    }

    fn inputs(&self) -> impl Iterator<Item = Matrix<'a, T>> {
        [self.a].into_iter().chain(self.b)
    }

    fn problem(&self) -> Option<String> {
        let a = self.a.layout;
        let c = self.c.layout;
        let n = a.shape().0;
        let mut inputs = self.inputs().map(|input| input.layout);
        Some(if c.shape() != (n, n) {
            format!("c is {c}, but the product of {a} and its transpose is {n}×{n}")
        } else if let Some(b) = self.b.map(|b| b.layout).filter(|b| b.shape() != a.shape()) {
            format!("shapes differ: a is {a}, b is {b}")
        } else if let Some(input) = inputs.find(|input| ![1, c.batch].contains(&input.batch)) {
            format!("batch counts differ: an input has {}, c {}", input.batch, c.batch)
        } else if let Some(layout) = self
            .inputs()
            .map(|input| input.layout)
            .chain([c])
            .find(|layout| layout.outer_batch != 1)
        {
            format!("it takes one level of batches, but got {layout}")
        } else {
            return self.method.problem(T::TYPE);
        })
    }

    /// `None` if `c` is empty.
    fn call(&self) -> Result<Option<RankUpdate>> {
        let Self { mut triangle, alpha, beta, .. } = *self;
        let layout = self.c.layout;
        if layout.is_empty() {
            return Ok(None);
        }
        let layouts = self.inputs().map(|input| input.layout).chain([layout]);
        Limit::REAL.check(layouts.map(|layout| layout.largest()))?;
        let k = if alpha == 0.0 { 0 } else { self.a.shape().1 };
        let view = |input: Matrix<'_, T>| View {
            columns: k,
            ..input.layout.view(input.region.address, T::TYPE, layout.batch)
        };
        // The sums are symmetric, so a transposed `c` only has them in the other triangle.
        if layout.transposed {
            triangle = triangle.flipped();
        }
        let c = layout.view(self.c.region.address, T::TYPE, layout.batch).stored();
        let alpha = if k == 0 { 0.0 } else { alpha };
        Ok(Some(RankUpdate { triangle, alpha, beta, a: view(self.a), b: self.b.map(view), c }))
    }
}

impl<T: Real> fmt::Debug for Syrk<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} in {:?}", self.name(), self.a.layout, T::TYPE)
    }
}

impl Routine for RankUpdate {
    fn has_products(&self) -> bool {
        self.a.columns > 0
    }

    fn is_large(&self) -> bool {
        let View { rows: n, columns: k, batch, .. } = self.a;
        let paid = k.saturating_sub(UNPAID_DEPTH);
        let pays = volume([n, n, paid, batch]) >= LEAST_PAID_VOLUME
            || n.saturating_mul(paid) >= LEAST_PAID_AREA;
        n >= LEAST_ORDER && volume([n, n, k, batch]) >= LEAST_VOLUME && pays
    }

    fn suits_vendor(&self) -> bool {
        let is_alike = self.b.is_none_or(|b| b.operand.transposed == self.a.operand.transposed);
        is_alike && (self.c.batch <= FEW_MATRICES || self.c.rows > BLOCK)
    }

    fn whole(&self) -> Work {
        Work::Syrk(*self)
    }

    fn in_blocks(&self, steps: &mut Steps) {
        let n = self.c.rows;
        let block = steps.block.unwrap_or(if n >= 8 * BLOCK { 2 * BLOCK } else { BLOCK });
        self.off_diagonal(steps, 0..n, block);
        // One matrix's whole blocks make a batch. Those of a batch are batches already.
        let gathered = if self.c.batch == 1 { n / block } else { 0 };
        if gathered > 0 {
            let down = |view: View| view.repeated(gathered, block * view.operand.steps().0);
            let first = self.on_diagonal(&(0..block));
            let c = first.c.repeated(gathered, block * (self.c.operand.stride + 1));
            Self { a: down(first.a), b: first.b.map(down), c, ..first }.through_scratch(steps);
        }
        for lines in ranges(n, block).skip(gathered) {
            self.on_diagonal(&lines).through_scratch(steps);
        }
    }
}

impl RankUpdate {
    /// Updates all of the triangle over `lines` but its diagonal blocks.
    fn off_diagonal(&self, steps: &mut Steps, lines: Range<usize>, block: usize) {
        if lines.len() <= block {
            return;
        }
        let cut = lines.start + middle(lines.len(), block);
        let halves = [lines.start..cut, cut..lines.end];
        let [rows, columns] = match self.triangle {
            Triangle::Lower => [&halves[1], &halves[0]],
            Triangle::Upper => [&halves[0], &halves[1]],
        };
        let mut add = |left: View, right: View, beta: f64| {
            let c = self.c.part(rows, columns);
            steps.multiply(self.alpha, left.row_range(rows), right.row_range(columns).t(), beta, c);
        };
        add(self.a, self.b.unwrap_or(self.a), self.beta);
        if let Some(b) = self.b {
            add(b, self.a, 1.0);
        }
        for half in halves {
            self.off_diagonal(steps, half, block);
        }
    }

    /// The update of the square over `lines`.
    fn on_diagonal(&self, lines: &Range<usize>) -> Self {
        let rows = |view: View| view.row_range(lines);
        Self { a: rows(self.a), b: self.b.map(rows), c: self.c.part(lines, lines), ..*self }
    }

    /// Computes the whole square in scratch memory, and adds its triangle to `c`.
    fn through_scratch(&self, steps: &mut Steps) {
        let Self { triangle, alpha, a, b, c, .. } = *self;
        let View { element, batch, rows: n, columns: k, .. } = a;
        let line_bytes = padded(n) * element.size();
        let count = (MOST_SUMS / (n * line_bytes)).max(1);
        // The product may copy both operands, beside the sums.
        let depth = (MOST_SCRATCH - MOST_SUMS - PRODUCT_SPARE) / (2 * line_bytes);
        let depth = 1 << depth.max(1).ilog2();
        for matrices in ranges(batch, count) {
            // Without any k, `c` is still scaled.
            for inner in ranges(k, depth).chain((k == 0).then_some(0..0)) {
                let part = |view: View| view.matrices(&matrices).part(&(0..n), &inner);
                let beta = if inner.start == 0 { self.beta } else { 1.0 };
                steps.scope(|steps| {
                    let sums = steps.temporary(element, [matrices.len(), n, n]);
                    steps.multiply(alpha, part(a), part(b.unwrap_or(a)).t(), 0.0, sums);
                    let c = c.matrices(&matrices);
                    let adds_transpose = b.is_some();
                    steps.push(Work::Merge(Merge { triangle, sums, adds_transpose, beta, c }));
                });
            }
        }
    }
}
