//! The backend extension, and its forward pass.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, TensorMetadata, backend_extension};
use burn::tensor::{DType, Shape};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::{into_contiguous, untile};
use burn_cubecl::ops::numeric::empty_device_dtype;
use burn_cubecl::tensor::CubeTensor;
use gpu_device_manager::kernel::{Element, Gemm, Precision, bf16, f16};
use gpu_device_manager::memory::{DeviceSlice, DeviceView, DeviceViewMut, Matrix};
use gpu_device_manager::{Error, Result, Stream};

use crate::layout::{self, Level, Stored};

/// The operands have been checked. Without a precision, the manager's settings hold.
#[backend_extension(Cube, Fusion, Autodiff)]
pub(crate) trait Products: Backend {
    #[fusion(dtype = a, shape = shape(a, b))]
    fn product(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        precision: Option<Precision>,
    ) -> FloatTensor<Self>;

    #[fusion(dtype = a, shape = shape(a, b))]
    fn biased_product(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        precision: Option<Precision>,
    ) -> FloatTensor<Self>;
}

fn shape(a: &Shape, b: &Shape) -> Shape {
    layout::product_shape(a, b).expect("the shapes were checked").into()
}

impl Products for CubeBackend {
    fn product(a: CubeTensor, b: CubeTensor, precision: Option<Precision>) -> CubeTensor {
        enqueue(a, b, None, precision)
    }

    fn biased_product(
        a: CubeTensor,
        b: CubeTensor,
        bias: CubeTensor,
        precision: Option<Precision>,
    ) -> CubeTensor {
        enqueue(a, b, Some(bias), precision)
    }
}

fn enqueue(
    a: CubeTensor,
    b: CubeTensor,
    bias: Option<CubeTensor>,
    precision: Option<Precision>,
) -> CubeTensor {
    let shape = shape(&a.shape(), &b.shape());
    let c = empty_device_dtype(a.client.clone(), a.device.clone(), shape, a.dtype);
    if c.meta.shape().contains(&0) {
        return c;
    }
    let [(a, stored_a), (b, stored_b), (c, stored_c)] = [a, b, c].map(as_matrices);
    let bias = bias.map(into_contiguous);
    let dimensions = [&a, &b, &c].map(|x| (&x.meta.shape()[..], &x.meta.strides()[..]));
    let product = Product {
        stored: [stored_a, stored_b, stored_c],
        levels: layout::levels(dimensions),
        precision: precision.filter(|_| matches!(c.dtype, DType::F32 | DType::Flex32)),
    };
    let inputs: Vec<_> = [&a, &b].into_iter().chain(&bias).map(|input| &input.handle).collect();
    let dtype = c.dtype;
    let work = move |stream: &Stream, inputs: &[DeviceView<u8>], c: DeviceViewMut<u8>| match dtype {
        DType::F16 => product.run::<f16>(stream, inputs, c),
        DType::BF16 => product.run::<bf16>(stream, inputs, c),
        DType::F32 | DType::Flex32 => product.run::<f32>(stream, inputs, c),
        DType::F64 => product.run::<f64>(stream, inputs, c),
        _ => Err(Error::other(format!("matmul: there is no product of {dtype:?}"))),
    };
    cubecl_cuda::enqueue(&c.client, "matmul", &inputs, &c.handle, work);
    c
}

/// Copies only a tensor that GEMM cannot read where it lies.
fn as_matrices(tensor: CubeTensor) -> (CubeTensor, Stored) {
    let tensor = untile(tensor);
    let stored = |tensor: &CubeTensor| Stored::of(tensor.meta.shape(), tensor.meta.strides());
    if let Some(stored) = stored(&tensor) {
        return (tensor, stored);
    }
    let copy = into_contiguous(tensor);
    let stored = stored(&copy).expect("a contiguous tensor is row-major");
    (copy, stored)
}

/// Lists go by `a`, `b` and `c`.
struct Product {
    stored: [Stored; 3],
    levels: Vec<Level>,
    precision: Option<Precision>,
}

impl Product {
    /// One GEMM takes the first two levels.
    fn run<T: Element>(
        &self,
        stream: &Stream,
        inputs: &[DeviceView<u8>],
        mut c: DeviceViewMut<u8>,
    ) -> Result<()> {
        let (a, b, mut c) = (inputs[0].cast::<T>()?, inputs[1].cast::<T>()?, c.cast_mut::<T>()?);
        let Stored { rows, columns, row_stride, .. } = self.stored[2];
        let bias = inputs.get(2).map(|bias| bias.cast::<T>()).transpose()?;
        let bias = bias.as_ref().map(|bias| bias.slice(..columns)).transpose()?;
        let (inner, outer) = (self.levels[0], self.levels[1]);
        for [at_a, at_b, at_c] in layout::offsets(&self.levels[2..]) {
            let (a, b, mut c) = (a.slice(at_a..)?, b.slice(at_b..)?, c.slice_mut(at_c..)?);
            let c = c
                .matrix_strided_mut(rows, columns, row_stride)?
                .batched(inner.count, inner.strides[2])?
                .outer_batched(outer.count, outer.strides[2])?;
            let mut gemm = Gemm::new(self.input(0, &a)?, self.input(1, &b)?, c);
            if let Some(bias) = &bias {
                gemm = gemm.bias(bias);
            }
            if let Some(precision) = self.precision {
                gemm = gemm.precision(precision);
            }
            gemm.run(stream)?;
        }
        Ok(())
    }

    fn input<'a, T: Element>(
        &self,
        index: usize,
        elements: &'a DeviceSlice<T>,
    ) -> Result<Matrix<'a, T>> {
        let Stored { rows, columns, row_stride, is_transposed } = self.stored[index];
        let (inner, outer) = (self.levels[0], self.levels[1]);
        let stored = elements
            .matrix_strided(rows, columns, row_stride)?
            .batched(inner.count, inner.strides[index])?
            .outer_batched(outer.count, outer.strides[index])?;
        Ok(if is_transposed { stored.t() } else { stored })
    }
}
