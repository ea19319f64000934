//! Checks a product, puts it into the form that a backend takes, and queues it.
#![allow(unsafe_code)]

use std::fmt;
use std::panic::Location;

use smallvec::SmallVec;

use crate::backend::{Activation, Bias, ElementType, GemmCall, GemmShape, Library, Scalars};
use crate::config::Precision;
use crate::error::{Error, ErrorKind, Result};
use crate::handles::Lease;
use crate::memory::{Layout, Lifetime, OwnedBlock, Region};
use crate::order::{Access, Mode, Operation};
use crate::stream::Stream;

/// A product of any element type.
pub(super) struct Product<'a> {
    pub(super) element: ElementType,
    /// `a`, `b` and `c`.
    pub(super) regions: [Region<'a>; 3],
    pub(super) layouts: [Layout; 3],
    pub(super) scale: Scale<'a>,
    pub(super) bias: Option<Region<'a>>,
    pub(super) activation: Option<Activation>,
    pub(super) precision: Option<Precision>,
}

#[derive(Clone, Copy)]
pub(super) enum Scale<'a> {
    Host(f64, f64),
    Device(Region<'a>, Region<'a>),
}

impl fmt::Display for Product<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gemm of {} by {} in {:?}", self.layouts[0], self.layouts[1], self.element)
    }
}

impl Product<'_> {
    pub(super) fn submit(&self, stream: &Stream, place: &'static Location<'static>) -> Result<()> {
        self.check()?;
        let scratch;
        let [a, b, c] = self.regions;
        let result =
            if matches!(self.scale, Scale::Host(_, 0.0)) { Mode::Write } else { Mode::ReadWrite };
        let mut accesses: SmallVec<[Access<'_>; 8]> = SmallVec::new();
        accesses.extend([a.access(Mode::Read), b.access(Mode::Read), c.access(result)]);
        accesses.extend(self.bias.map(|bias| bias.access(Mode::Read)));
        if let Scale::Device(alpha, beta) = self.scale {
            accesses.extend([alpha.access(Mode::Read), beta.access(Mode::Read)]);
        }
        stream.target().check(&accesses)?;
        if self.layouts[2].is_empty() {
            return Ok(());
        }
        let mut call = self.call(stream.timeline().context.settings.sgemm_precision)?;
        scratch = scratch_for(stream, &mut call, place)?;
        let scratch = scratch.region(scratch.bytes);
        accesses.push(scratch.access(Mode::Write));
        let mut lease = Lease::new(&*stream.core().handles, Library::Cublas)?;
        let method = if call.shape.precision == Precision::Split { "split " } else { "" };
        let name = format_args!("{method}{self}");
        let done = stream.target().submit(Operation::named(&name), &accesses, |raw| {
            // SAFETY: each layout was checked against its region, and every region is declared.
            unsafe { lease.parts().0.gemm(raw, &call, scratch.raw_access(true)) }
        });
        done.map(drop)
    }

    fn check(&self) -> Result<()> {
        let [a, b, c] = self.layouts;
        let ((m, k), (inner, n)) = (a.shape(), b.shape());
        let problem = if k != inner {
            format!("inner dimensions differ: a is {a}, b is {b}")
        } else if c.shape() != (m, n) {
            format!("c is {c}, but the product of {a} and {b} is {m}×{n}")
        } else if [a, b].iter().any(|input| input.batch != c.batch && input.batch != 1) {
            format!("batch counts differ: a has {}, b {}, c {}", a.batch, b.batch, c.batch)
        } else if let Some(len) =
            self.bias.map(|bias| bias.bytes / self.element.size()).filter(|&len| len != n)
        {
            format!("the bias has {len} elements, but c has {n} columns")
        } else if let Scale::Device(alpha, beta) = self.scale
            && let lens = [alpha, beta].map(|scalar| scalar.bytes / self.element.scalar_size())
            && lens != [1, 1]
        {
            format!("alpha and beta must be one element each, not {} and {}", lens[0], lens[1])
        } else if let Some(precision) = self.precision
            && precision != Precision::Full
            && self.element != ElementType::F32
        {
            format!("{precision:?} is a precision of F32, not of {:?}", self.element)
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    fn call(&self, sgemm_precision: Precision) -> Result<GemmCall> {
        let ([mut a, mut b, mut c], mut addresses) =
            (self.layouts, self.regions.map(|region| region.address));
        let mut bias = Bias::PerColumn;
        // A backend writes rows, and cᵀ = bᵀ * aᵀ.
        if c.transposed {
            (a, b, c, bias) = (b.t(), a.t(), c.t(), Bias::PerRow);
            addresses.swap(0, 1);
        }
        let ((m, n), mut k) = (c.shape(), a.shape().1);
        let largest = [m, n, k, c.batch, a.row_stride, b.row_stride, c.row_stride]
            .into_iter()
            .fold(0, usize::max);
        if largest > i32::MAX as usize {
            return Err(Error::overflow(format!(
                "a dimension, row stride or batch count of {largest}; the most is 2³¹ − 1"
            )));
        }
        let scalars = match self.scale {
            Scale::Host(alpha, beta) if alpha == 0.0 || k == 0 => {
                k = 0;
                Scalars::Host { alpha: 0.0, beta }
            }
            Scale::Host(alpha, beta) => Scalars::Host { alpha, beta },
            Scale::Device(alpha, beta) => {
                Scalars::Device { alpha: alpha.address, beta: beta.address }
            }
        };
        let shape = GemmShape {
            element: self.element,
            precision: self
                .precision
                .or((self.element == ElementType::F32).then_some(sgemm_precision))
                .unwrap_or_default(),
            m,
            n,
            k,
            batch: c.batch,
            a: a.operand(),
            b: b.operand(),
            c: c.operand(),
            bias: self.bias.map(|_| bias),
            activation: self.activation,
        };
        let ([a, b, c], bias) = (addresses, self.bias.map_or(0, |bias| bias.address));
        Ok(GemmCall { shape, scalars, a, b, c, bias })
    }
}

/// The memory that the backend asks for. This also sets the precision that it will compute in.
#[inline]
fn scratch_for(
    stream: &Stream,
    call: &mut GemmCall,
    place: &'static Location<'static>,
) -> Result<OwnedBlock> {
    let memory = &stream.core().memory;
    let needs = memory.allocator.with_recovery(|| memory.context.driver.prepare_gemm(call))?;
    call.shape.precision = needs.precision;
    match stream.alloc_block(needs.scratch_bytes, Lifetime::Operation, place) {
        Err(error)
            if needs.precision == Precision::Split
                && matches!(error.kind(), ErrorKind::OutOfMemory { .. }) =>
        {
            log::warn!("a split product is computed in full, for lack of scratch memory: {error}");
            call.shape.precision = Precision::Full;
            scratch_for(stream, call, place)
        }
        scratch => scratch,
    }
}
