//! The driver and libraries that the backend rests on, with their versions.

use super::vendor::{nvml, nvrtc};
use super::{blas, collective, handle};
use crate::backend::gpu::vendor::status::cu;
use crate::backend::{Component, Library};
use crate::error::Result;

/// The newest CUDA that the driver supports, major and minor.
pub(crate) fn driver_version() -> Result<(i32, i32)> {
    let mut version = 0;
    // SAFETY: `version` is writable.
    unsafe { cu!(cuDriverGetVersion(&raw mut version)) }.check()?;
    Ok((version / 1000, version % 1000 / 10))
}

/// The major, minor and patch version from a library's `GetProperty`, or 0 for what it does not tell.
pub(crate) fn properties(get: unsafe extern "C" fn(i32, *mut i32) -> i32) -> [i32; 3] {
    [0, 1, 2].map(|which| {
        let mut value = 0;
        // SAFETY: `value` is writable, and `which` is a `libraryPropertyType`.
        unsafe { get(which, &mut value) };
        value
    })
}

pub(crate) fn dotted([major, minor, patch]: [i32; 3]) -> String {
    format!("{major}.{minor}.{patch}")
}

pub(crate) fn list() -> Vec<Component> {
    let cuda = driver_version().map(|(major, minor)| format!("for CUDA {major}.{minor}"));
    let plain = |library| handle::version(library).map(dotted);
    [
        ("driver", "everything", cuda),
        ("NVML", "Selection::MostFreeMemory", nvml::version()),
        ("cuBLAS", "GEMM", Ok(dotted(blas::version()))),
        ("cuBLASLt", "small products, bias and activation", plain(Library::CublasLt)),
        ("NVRTC", "Module::compile and split precision", nvrtc::version()),
        ("cuDNN", "its handles", plain(Library::Cudnn)),
        ("cuSPARSE", "its handles", plain(Library::Cusparse)),
        ("NCCL", "collectives", collective::version().map(dotted)),
    ]
    .map(|(name, needed_for, version)| Component { name, needed_for, version })
    .into()
}
