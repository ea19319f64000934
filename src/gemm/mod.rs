//! Matrix products.

mod element;
mod product;

use std::fmt;
use std::panic::Location;

pub use self::element::{Element, from_f32, scalar, to_f32};
use self::product::{Product, Scale};
use crate::backend::Activation;
use crate::config::Precision;
use crate::error::Result;
use crate::memory::{DeviceSlice, Matrix, MatrixMut};
use crate::process::entry::api;
use crate::stream::Stream;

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
