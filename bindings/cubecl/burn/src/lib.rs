//! The products of `gpu-device-manager` for Burn 0.22.1, whose own `matmul` has no hook: [`matmul`], and a
//! [`Linear`] that uses it. Both have their backward pass.
//!
//! They need a CUDA device of a Burn whose `cubecl-cuda` is patched with the runtime in the folder above.
//!
//! | Module | Job |
//! |---|---|
//! | `product`, `layout` | A product of CubeCL's tensors as the library's GEMM |
//! | `autodiff` | Its backward pass |
//! | `linear` | The layer |

mod autodiff;
mod layout;
mod linear;
mod product;

use burn::backend::Dispatch;
use burn::tensor::Tensor;
pub use gpu_device_manager::kernel::Precision;
pub use linear::Linear;

use crate::product::Products;

/// As `a.matmul(b)`: the last two dimensions are matrices, and the others broadcast. A product of `f32` has
/// the precision that the manager's settings name. Quantized tensors are dequantized first.
///
/// # Panics
/// As Burn's operations do, if shapes, types or devices do not match. An error of the device comes out
/// when the result is read.
#[track_caller]
pub fn matmul<const D: usize>(a: Tensor<D>, b: Tensor<D>) -> Tensor<D> {
    multiply(a, b, None, None)
}

/// [`matmul`] with this precision for `f32`, forward and backward. Other types have only their own.
#[track_caller]
pub fn matmul_in<const D: usize>(precision: Precision, a: Tensor<D>, b: Tensor<D>) -> Tensor<D> {
    multiply(a, b, None, Some(precision))
}

/// A bias has one row. This checks on the caller's thread, as Burn runs the product later on another.
#[track_caller]
fn multiply<const D: usize>(
    a: Tensor<D>,
    b: Tensor<D>,
    bias: Option<Tensor<D>>,
    precision: Option<Precision>,
) -> Tensor<D> {
    let (a, b, bias) = (a.dequantize(), b.dequantize(), bias.map(Tensor::dequantize));
    let (left, right) = (a.dims(), b.dims());
    assert!(
        layout::product_shape(&left, &right).is_some(),
        "matmul: the shapes {left:?} and {right:?} have no product"
    );
    let (dtype, device) = (a.dtype(), a.device().without_autodiff());
    for other in [&b].into_iter().chain(&bias) {
        assert_eq!(dtype, other.dtype(), "matmul: the types differ");
        assert_eq!(device, other.device().without_autodiff(), "matmul: the devices differ");
    }
    let (a, b) = (a.into_dispatch(), b.into_dispatch());
    Tensor::from_dispatch(match bias {
        None => Dispatch::product(a, b, precision),
        Some(bias) => Dispatch::biased_product(a, b, bias.into_dispatch(), precision),
    })
}
