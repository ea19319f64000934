//! The driver and libraries that the backend rests on, with their versions.

use super::vendor::cuda::driver_version;
use super::vendor::{cublas, nvml, nvrtc};
use super::{collective, handle};
use crate::backend::{Component, Library};

pub(super) fn dotted([major, minor, patch]: [i32; 3]) -> String {
    format!("{major}.{minor}.{patch}")
}

pub(crate) fn list() -> Vec<Component> {
    let cuda = driver_version().map(|(major, minor)| format!("for CUDA {major}.{minor}"));
    let plain = |library| handle::version(library).map(dotted);
    [
        ("driver", "everything", cuda),
        ("NVML", "Selection::MostFreeMemory", nvml::version()),
        ("cuBLAS", "GEMM", Ok(dotted(cublas::version()))),
        ("cuBLASLt", "small products, bias and activation", plain(Library::CublasLt)),
        ("NVRTC", "Module::compile and split precision", nvrtc::version()),
        ("cuDNN", "its handles", plain(Library::Cudnn)),
        ("cuSPARSE", "its handles", plain(Library::Cusparse)),
        ("NCCL", "collectives", collective::version().map(dotted)),
    ]
    .map(|(name, needed_for, version)| Component { name, needed_for, version })
    .into()
}
