//! The native half of the Python package. `gpu_device_manager/_native.pyi` lists what it holds.
//!
//! It also exports the functions of the preload library, which take effect once it is made global.

#[cfg(not(target_os = "linux"))]
compile_error!("the Python package needs Linux");

mod array;
mod loan;
mod matmul;
mod operand;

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
    use std::path::PathBuf;

    use manager::Config;
    use manager::kernel::precompiled;
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{Error, array::Array, matmul::matmul};
    use super::{Result, gpu, loan};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        manager::init_logging();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }

    #[pyfunction]
    fn backend(py: Python<'_>) -> Result<String> {
        py.detach(|| Ok(gpu().backend()?.to_string()))
    }

    #[pyfunction]
    fn memory_limit() -> Result<Option<u64>> {
        Ok(Config::from_env()?.get_memory_limit())
    }

    #[pyfunction]
    fn raw_stream(py: Python<'_>, device: u32) -> Result<usize> {
        py.detach(|| Ok(gpu().device(device)?.default_stream()?.as_raw()?.addr()))
    }

    #[pyfunction]
    fn stats(py: Python<'_>, device: u32) -> Result<String> {
        py.detach(|| Ok(serde_json::json!(gpu().device(device)?.stats()?).to_string()))
    }

    #[pyfunction]
    fn trim(py: Python<'_>, device: u32) -> Result<()> {
        py.detach(|| {
            let device = gpu().device(device)?;
            loan::settle(&device)?;
            Ok(device.trim()?)
        })
    }

    #[pyfunction]
    fn use_kernels(folder: PathBuf) {
        // The package may be imported anew, and then the first folder stays.
        _ = precompiled::use_folder(folder);
    }

    #[pyfunction]
    fn build_kernels(folder: PathBuf, cuda: u32) -> Result<()> {
        Ok(precompiled::build(folder, cuda)?)
    }

    #[pyfunction]
    fn split_products() -> u64 {
        preload::report::split_products()
    }

    #[pyfunction]
    fn start_report() {
        preload::report::start();
    }

    #[pyfunction]
    fn report() -> Option<String> {
        preload::report::table()
    }

    #[pyfunction]
    fn alias_cublas_of_setting() -> PyResult<()> {
        preload::alias::load_from_setting().map_err(Error::new_err)
    }

    /// For a JAX that may never start. If it does, it warns of a failure.
    #[pyfunction]
    fn alias_cublas_ahead(file: PathBuf) {
        if let Err(cause) = preload::alias::load(&file) {
            log::debug!("cuBLAS gets no aliases: {cause}");
        }
    }

    /// A failure only warns, as the program works without.
    #[pyfunction]
    fn alias_cublas_for_jax(file: Option<PathBuf>) {
        preload::alias::expect_user();
        if !preload::alias::is_loaded()
            && let Err(cause) = file
                .ok_or_else(|| "its cuBLAS is not from pip".to_owned())
                .and_then(|file| preload::alias::load(&file))
        {
            let variable = preload::alias::VARIABLE;
            log::warn!(
                "JAX's products are left to cuBLAS: {cause}; to have them taken, set {variable} to the path of libcublas.so"
            );
        }
    }

    #[pyfunction]
    fn is_cublas_loaded() -> bool {
        preload::is_cublas_loaded()
    }
}
