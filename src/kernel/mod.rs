//! Computing: matrix products, and kernels of the user's own.
#![allow(unsafe_code)]

mod gemm;
mod launch;
mod module;
mod split;

pub use gemm::{Element, Gemm, gemm, sgemm};
pub use half::{bf16, f16};
pub use launch::Launch;
pub use module::{Kernel, Module};

pub use crate::backend::{Activation, Grid, HostCall};
pub use crate::config::Precision;
