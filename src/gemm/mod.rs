//! Matrix products.
#![allow(unsafe_code)]

mod split;

use std::fmt;
use std::panic::Location;

use bytemuck::Pod;
use half::{bf16, f16};
use smallvec::SmallVec;

use self::split::Split;
use crate::backend::{Activation, Bias, ElementType, GemmCall, GemmShape, Library, Scalars};
use crate::config::Precision;
use crate::error::{Error, Result};
use crate::handles::Lease;
use crate::memory::{DeviceSlice, Layout, Matrix, MatrixMut, Region};
use crate::order::{Access, Operation};
use crate::process::entry::api;
use crate::stream::Stream;

pub(crate) trait Sealed {
    const TYPE: ElementType;
}

/// An element type of GEMM: `f32`, `f64`, [`f16`](struct@f16) or [`bf16`].
#[allow(private_bounds)]
pub trait Element: Pod + Sealed {
    /// The type of alpha and beta, and of the sums: `f64` for `f64`, and `f32` for the others.
    type Scalar: Pod + Into<f64>;
}

macro_rules! element {
    ($($type:ty: $name:ident, $scalar:ty);*) => {$(
        impl Sealed for $type {
            const TYPE: ElementType = ElementType::$name;
        }

        impl Element for $type {
            type Scalar = $scalar;
        }
    )*};
}
element!(f16: F16, f32; bf16: Bf16, f32; f32: F32, f32; f64: F64, f64);

/// Queues `c = alpha * a * b + beta * c` in single precision, by default with cuBLAS. See
/// [`Precision`] for faster ways.
///
/// BLAS's rules for zero hold: with `beta` 0, `c` is not read; with `alpha` 0 or an inner dimension of
/// 0, `a` and `b` are not. Dimensions, row strides and batch counts are at most 2³¹ − 1. The same call
/// gives the same bits on any stream.
///
/// ```
/// # use gpu_device_manager::{Config, GpuDeviceManager, kernel};
/// # let gpu = GpuDeviceManager::new(Config::default());
/// # let stream = gpu.device(0)?.default_stream()?;
/// let a = stream.upload(&[1.0, 2.0, 3.0, 4.0])?;
/// let mut c = stream.alloc(4)?;
/// kernel::sgemm(&stream, 1.0, a.matrix(2, 2)?.t(), a.matrix(2, 2)?, 0.0, c.matrix_mut(2, 2)?)?;
/// assert_eq!(*stream.download(&c)?.wait()?, [10.0, 14.0, 14.0, 20.0]);
/// # Ok::<(), gpu_device_manager::Error>(())
/// ```
#[inline]
#[track_caller]
pub fn sgemm(
    stream: &Stream,
    alpha: f32,
    a: Matrix<'_, f32>,
    b: Matrix<'_, f32>,
    beta: f32,
    c: MatrixMut<'_, f32>,
) -> Result<()> {
    Gemm::new(a, b, c).scale(alpha, beta).queue("sgemm", stream)
}

/// Like [`sgemm`], for any [`Element`].
#[inline]
#[track_caller]
pub fn gemm<T: Element>(
    stream: &Stream,
    alpha: T::Scalar,
    a: Matrix<'_, T>,
    b: Matrix<'_, T>,
    beta: T::Scalar,
    c: MatrixMut<'_, T>,
) -> Result<()> {
    Gemm::new(a, b, c).scale(alpha, beta).run(stream)
}

/// A product with options: `c = activation(alpha * a * b + beta * c + bias)`, under the rules of
/// [`sgemm`].
///
/// If `c` is a batch, `a` and `b` are each a batch of the same count, or one matrix that is used for all.
///
/// ```
/// # use gpu_device_manager::{Config, GpuDeviceManager};
/// use gpu_device_manager::kernel::{Activation, Gemm};
/// # let gpu = GpuDeviceManager::new(Config::default());
/// # let stream = gpu.device(0)?.default_stream()?;
/// let x = stream.upload(&[1.0f32, 2.0])?;
/// let weights = stream.upload(&[1.0, -1.0, 1.0, -1.0])?;
/// let bias = stream.upload(&[0.5, 0.5])?;
/// let mut y = stream.alloc(2)?;
/// Gemm::new(x.matrix(1, 2)?, weights.matrix(2, 2)?, y.matrix_mut(1, 2)?)
///     .bias(&bias)
///     .activation(Activation::Relu)
///     .run(&stream)?;
/// assert_eq!(*stream.download(&y)?.wait()?, [3.5, 0.0]);
/// # Ok::<(), gpu_device_manager::Error>(())
/// ```
#[must_use = "nothing is queued until `run`"]
pub struct Gemm<'a, T: Element> {
    product: Product<'a>,
    element: std::marker::PhantomData<MatrixMut<'a, T>>,
}

struct Product<'a> {
    element: ElementType,
    /// `a`, `b` and `c`.
    regions: [Region<'a>; 3],
    layouts: [Layout; 3],
    scale: Scale<'a>,
    bias: Option<Region<'a>>,
    activation: Option<Activation>,
    precision: Option<Precision>,
}

#[derive(Clone, Copy)]
enum Scale<'a> {
    Host(f64, f64),
    Device(Region<'a>, Region<'a>),
}

impl<'a, T: Element> Gemm<'a, T> {
    /// `c = a * b`.
    #[inline]
    pub fn new(a: Matrix<'a, T>, b: Matrix<'a, T>, c: MatrixMut<'a, T>) -> Self {
        let product = Product {
            element: T::TYPE,
            regions: [a.region, b.region, c.region],
            layouts: [a.layout, b.layout, c.layout],
            scale: Scale::Host(1.0, 0.0),
            bias: None,
            activation: None,
            precision: None,
        };
        Self { product, element: std::marker::PhantomData }
    }

    /// Sets alpha and beta. A graph replays with these values.
    #[inline]
    pub fn scale(mut self, alpha: T::Scalar, beta: T::Scalar) -> Self {
        self.product.scale = Scale::Host(alpha.into(), beta.into());
        self
    }

    /// Reads alpha and beta, one element each, from device memory when the product runs. A graph
    /// reads them at each replay.
    ///
    /// `a` and `b` are then read even if alpha is 0, as cuBLAS does, so an infinity or a NaN in them
    /// can reach `c`.
    pub fn scale_from(
        mut self,
        alpha: &'a DeviceSlice<T::Scalar>,
        beta: &'a DeviceSlice<T::Scalar>,
    ) -> Self {
        self.product.scale = Scale::Device(alpha.region(), beta.region());
        self
    }

    /// Adds `bias`, which has an element for each column of `c`, to every row.
    pub fn bias(mut self, bias: &'a DeviceSlice<T>) -> Self {
        self.product.bias = Some(bias.region());
        self
    }

    /// Applies `activation` to each entry, last.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.product.activation = Some(activation);
        self
    }

    /// Overrides [`Config::sgemm_precision`](crate::Config::sgemm_precision). Only `f32` has another
    /// precision than full.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.product.precision = Some(precision);
        self
    }

    /// Queues the product.
    #[inline]
    #[track_caller]
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.queue("gemm", stream)
    }

    #[inline]
    #[track_caller]
    fn queue(&self, call: &'static str, stream: &Stream) -> Result<()> {
        let place = Location::caller();
        api(call, || self.product.submit(stream, place))
    }
}

impl<T: Element> fmt::Debug for Gemm<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.product, f)
    }
}

impl fmt::Display for Product<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gemm of {} by {} in {:?}", self.layouts[0], self.layouts[1], self.element)
    }
}

impl Product<'_> {
    fn submit(&self, stream: &Stream, place: &'static Location<'static>) -> Result<()> {
        self.check()?;
        let (mut lease, split);
        let [a, b, c] = self.regions;
        let mut accesses: SmallVec<[Access<'_>; 8]> = SmallVec::new();
        accesses.extend([a.access(false), b.access(false), c.access(true)]);
        accesses.extend(self.bias.map(|bias| bias.access(false)));
        if let Scale::Device(alpha, beta) = self.scale {
            accesses.extend([alpha.access(false), beta.access(false)]);
        }
        stream.timeline().check_operands(&accesses)?;
        if self.layouts[2].is_empty() {
            return Ok(());
        }
        let mut call = self.call(stream.timeline().context.settings.sgemm_precision)?;
        if call.shape.precision == Precision::Split {
            split = Split::prepare(stream, &call, place)?;
            if let Some(split) = &split {
                accesses.push(split.scratch().access(true));
                let name = format_args!("split {self}");
                // SAFETY: each layout was checked against its region, and every region is declared.
                let issue = |raw: &_| unsafe { split.issue(raw, &call) };
                return stream
                    .timeline()
                    .submit(Operation::named(&name), &mut accesses, issue)
                    .map(drop);
            }
            call.shape.precision = Precision::Full;
        }
        lease = Lease::new(&*stream.core().handles, Library::Cublas, stream.source(), place)?;
        let (handle, Some(workspace)) = lease.parts() else {
            unreachable!("cuBLAS has a workspace")
        };
        accesses.push(workspace.access(true));
        let done = stream.timeline().submit(Operation::named(self), &mut accesses, |raw| {
            // SAFETY: each layout was checked against its region, and every region is declared.
            unsafe { handle.gemm(raw, &call, workspace.raw_access(true)) }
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
