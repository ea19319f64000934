//! The element types of GEMM, and their conversions for generic code.

use bytemuck::{Pod, cast};
use half::{bf16, f16};

use crate::backend::{ElementType, Typed};

/// An element type of GEMM: `f32`, `f64`, [`f16`](struct@f16) or [`bf16`]. Generic code converts one
/// with [`from_f32`] and [`to_f32`].
#[allow(private_bounds)]
pub trait Element: Pod + Typed {
    /// The type of alpha and beta, and of the sums: `f64` for `f64`, and `f32` for the others.
    type Scalar: Pod + Into<f64>;
}

macro_rules! elements {
    ($($type:ty: $scalar:ty),*) => {$(
        impl Element for $type {
            type Scalar = $scalar;
        }
    )*};
}
elements!(f16: f32, bf16: f32, f32: f32, f64: f64);

/// The element that is nearest to `value`, with ties to even.
///
/// ```
/// use gpu_device_manager::kernel::{self, Element, bf16};
///
/// fn round_trip<T: Element>(value: f32) -> f32 {
///     kernel::to_f32(kernel::from_f32::<T>(value))
/// }
/// assert_eq!((round_trip::<bf16>(257.0), round_trip::<f64>(257.0)), (256.0, 257.0));
/// ```
#[inline]
pub fn from_f32<T: Element>(value: f32) -> T {
    match T::TYPE {
        ElementType::F16 => cast(f16::from_f32(value)),
        ElementType::Bf16 => cast(bf16::from_f32(value)),
        ElementType::F64 => cast(f64::from(value)),
        _ => cast(value),
    }
}

/// `element` as an `f32`. Only an `f64` is rounded.
#[inline]
pub fn to_f32<T: Element>(element: T) -> f32 {
    match T::TYPE {
        ElementType::F16 => cast::<T, f16>(element).to_f32(),
        ElementType::Bf16 => cast::<T, bf16>(element).to_f32(),
        ElementType::F64 => cast::<T, f64>(element) as f32,
        _ => cast(element),
    }
}

/// `value` as the alpha or beta of a product of `T`.
#[inline]
pub fn scalar<T: Element>(value: f32) -> T::Scalar {
    if T::TYPE == ElementType::F64 { cast(f64::from(value)) } else { cast(value) }
}
