//! The framework's products, as BLAS describes them.

use std::panic::Location;

use super::capture_mode::CaptureMode;
use super::streams::Found;
use super::visit::Visit;
use super::{ForeignStream, Guest};
use crate::backend::{
    Activation, Bias, ElementType, GemmCall, GemmShape, Library, Operand, RawAccess, Scalars,
};
use crate::config::Precision;
use crate::error::{Error, Result};
use crate::handles::Lease;
use crate::process::entry::Inside;

/// A batch of column-major matrices. Strides are in elements.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct BlasMatrix {
    pub values: *const f32,
    pub is_transposed: bool,
    pub leading_dimension: i64,
    pub batch_stride: i64,
}

/// `c = activation(alpha * a * b + beta * c + bias)`, where `c` is m×n and the bias has m elements.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct BlasProduct {
    pub m: i64,
    pub n: i64,
    pub k: i64,
    pub batch: i64,
    pub alpha: f32,
    pub beta: f32,
    pub a: BlasMatrix,
    pub b: BlasMatrix,
    pub c: BlasMatrix,
    pub bias: Option<*const f32>,
    pub activation: Option<Activation>,
}

fn count(value: i64) -> Option<usize> {
    (1..=i32::MAX.into()).contains(&value).then_some(value as usize)
}

fn address(values: *const f32) -> Option<usize> {
    (!values.is_null() && values.is_aligned()).then_some(values.addr())
}

impl BlasMatrix {
    /// Its transpose as a row-major operand, if it can be one of `rows` and `columns`.
    fn operand(&self, (rows, columns): (usize, usize), batch: usize) -> Option<Operand> {
        let least = if self.is_transposed { columns } else { rows };
        let stride = count(self.leading_dimension).filter(|&stride| stride >= least)?;
        let batch_stride = if batch == 1 { 0 } else { self.batch_stride.try_into().ok()? };
        Some(Operand { transposed: self.is_transposed, stride, batch_stride })
    }
}

impl BlasProduct {
    /// A backend writes rows, and cᵀ = bᵀ * aᵀ. `None` for all that is empty, trivial or wrong.
    fn call(&self, precision: Precision) -> Option<GemmCall> {
        let [m, n, k, batch] = [self.m, self.n, self.k, self.batch].map(count);
        let (m, n, k, batch) = (m?, n?, k?, batch?);
        let c = self.c.operand((m, n), batch)?;
        let is_apart = batch == 1 || c.batch_stride >= (n - 1) * c.stride + m;
        if !is_apart || c.transposed || self.alpha == 0.0 {
            return None;
        }
        let shape = GemmShape {
            element: ElementType::F32,
            inputs: [ElementType::F32; 2],
            scales: None,
            precision,
            m: n,
            n: m,
            k,
            batch,
            a: self.b.operand((k, n), batch)?,
            b: self.a.operand((m, k), batch)?,
            c,
            addend: None,
            bias: self.bias.map(|_| Bias::PerColumn),
            activation: self.activation,
        };
        Some(GemmCall {
            shape,
            scalars: Scalars::Host { alpha: self.alpha.into(), beta: self.beta.into() },
            a: address(self.b.values)?,
            b: address(self.a.values)?,
            c: address(self.c.values)?,
            bias: self.bias.map_or(Some(0), address)?,
            addend: 0,
            scales: [0; 2],
        })
    }
}

impl Guest<'_> {
    /// Queues `product` on `stream`, in this thread's current context. It gives false, having queued
    /// nothing, for a product that would not be computed in `precision`, and for one that is empty or wrong.
    ///
    /// # Safety
    /// The stream is alive. The matrices are device memory that the product may use in the stream's order.
    #[track_caller]
    pub unsafe fn multiply(
        &self,
        stream: *mut std::ffi::c_void,
        product: &BlasProduct,
        precision: Precision,
    ) -> Result<bool> {
        let place = Location::caller();
        let Some((call, context)) = product.call(precision).zip(self.foreign.current_context())
        else {
            return Ok(false);
        };
        let stream = ForeignStream { device: context.0, raw: stream, is_permanent: false };
        self.visit_unrelaxed("multiply", stream.device, |visit, mode| {
            match visit.context == Some(context) {
                // SAFETY: the caller vouches for the stream and the matrices.
                true => unsafe { visit.multiply(stream, &call, place, mode) },
                false => Err(Error::unsupported(
                    "a context other than the primary one, or a device that has been reset",
                )),
            }
        })
    }
}

impl Visit {
    unsafe fn multiply(
        &self,
        stream: ForeignStream,
        call: &GemmCall,
        place: &'static Location<'static>,
        mode: &CaptureMode,
    ) -> Result<bool> {
        mode.relax();
        let (driver, allocator) = (&self.core.context.driver, &self.core.memory.allocator);
        let needs = allocator.with_recovery(|| driver.prepare_gemm(call))?;
        if needs.precision != call.shape.precision {
            return Ok(false);
        }
        let (mut lease, bytes) =
            (Lease::new(&*self.core.handles, Library::Cublas)?, needs.scratch_bytes);
        // SAFETY: the caller vouches for the stream and the matrices, and the scratch memory is the stream's.
        unsafe {
            let raw = match self.find(stream, mode)? {
                Found::Live(known) => known.cache.timeline.raw()?,
                Found::Capturing(_) => driver.borrow_raw_stream(stream.raw)?,
                Found::Blocked => return Ok(false),
            };
            let scratch =
                (bytes > 0).then(|| self.alloc(stream, bytes, place, mode)).transpose()?;
            let inside = Inside::begin();
            let queued = lease.parts().0.gemm(
                &*raw,
                &[*call],
                RawAccess::write(scratch.as_ref().map_or(0, |scratch| scratch.0), bytes),
            );
            drop(inside);
            // The product is queued either way, and must not be computed a second time.
            if let Some(Err(error)) = scratch.map(|scratch| self.free(scratch, mode)) {
                log::error!("a product's scratch memory is lost: {error}");
            }
            queued.map(|()| true)
        }
    }
}
