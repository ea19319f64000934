//! The native half of the Python package. `gpu_device_manager/_native.pyi` lists what it holds.
//!
//! It also exports the functions of the preload library, which take effect once it is made global.

#[cfg(not(target_os = "linux"))]
compile_error!("the Python package needs Linux");

mod array;
mod cupy;
mod matmul;
mod operand;
mod torch;

use manager::{ErrorKind, GpuDeviceManager};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pyo3::create_exception!(
    gpu_device_manager,
    Error,
    PyRuntimeError,
    "A failure of the device, its driver or its settings."
);

fn gpu() -> &'static GpuDeviceManager {
    GpuDeviceManager::instance()
}

/// Frees a framework's memory, in a destructor that can take no error.
fn free(pointer: *mut std::ffi::c_void) {
    if let Err(error) = preload::guest().and_then(|guest| guest.free(pointer))
        && !matches!(
            error.kind(),
            ErrorKind::Exiting { .. } | ErrorKind::Forked { .. } | ErrorKind::DeviceLost { .. }
        )
    {
        log::error!("the memory at {pointer:p} is lost: {}", error.kind());
    }
}

/// An exception, to which `?` also converts the library's errors.
struct Raised(PyErr);

type Result<T> = std::result::Result<T, Raised>;

impl From<manager::Error> for Raised {
    fn from(error: manager::Error) -> Self {
        let text = error.kind().to_string();
        Self(match error.kind() {
            ErrorKind::OutOfMemory { .. } => PyMemoryError::new_err(text),
            ErrorKind::InvalidArgument { .. }
            | ErrorKind::Overflow { .. }
            | ErrorKind::DeviceOutOfRange { .. } => PyValueError::new_err(text),
            _ => Error::new_err(text),
        })
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{Error, array::Array, cupy::Allocation, matmul::matmul, torch::install_torch};
    use super::{Result, gpu};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        manager::init_logging();
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("TORCH_HOOKS", super::torch::hooks().to_vec())
    }

    #[pyfunction]
    fn backend(py: Python<'_>) -> Result<String> {
        py.detach(|| Ok(gpu().backend()?.to_string()))
    }

    #[pyfunction]
    fn raw_stream(py: Python<'_>, device: u32) -> Result<usize> {
        py.detach(|| Ok(gpu().device(device)?.default_stream()?.as_raw()?.addr()))
    }

    #[pyfunction]
    fn stats(py: Python<'_>, device: u32) -> Result<String> {
        py.detach(|| {
            // Only as a guest can it ask during a framework's capture.
            let stats = match preload::guest() {
                Ok(guest) => guest.stats(device),
                Err(_) => gpu().device(device)?.stats(),
            };
            Ok(serde_json::json!(stats?).to_string())
        })
    }

    #[pyfunction]
    fn usage(py: Python<'_>, device: u32) -> Result<[(u64, u64); 2]> {
        py.detach(|| Ok(preload::guest()?.usage(device)?))
    }

    #[pyfunction]
    fn split_products() -> u64 {
        preload::split_products()
    }

    #[pyfunction]
    fn is_cublas_loaded() -> bool {
        preload::is_cublas_loaded()
    }
}
