//! Computing: matrix products, and kernels of the user's own.
#![allow(unsafe_code)]

mod launch;
mod module;

pub use half::{bf16, f16};
pub use launch::Launch;
pub use module::{Kernel, Module};

pub use crate::backend::{Activation, Grid, HostCall};
pub use crate::config::Precision;
pub use crate::gemm::{Element, Gemm, from_f32, gemm, scalar, sgemm, to_f32};
