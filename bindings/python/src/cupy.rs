//! Memory for CuPy.

use std::ffi::c_void;

use manager::guest::ForeignStream;
use pyo3::prelude::*;

use crate::Result;

/// Device memory that is freed with this object. It keeps its `cupy.cuda.Stream` alive until then.
#[pyclass(frozen, module = "gpu_device_manager._native")]
pub(crate) struct Allocation {
    #[pyo3(get)]
    address: usize,
    _stream: Py<PyAny>,
}

#[pymethods]
impl Allocation {
    #[new]
    fn new(py: Python<'_>, bytes: usize, device: u32, stream: Py<PyAny>) -> Result<Self> {
        let raw: usize = stream.getattr(py, pyo3::intern!(py, "ptr"))?.extract(py)?;
        let address = py.detach(|| {
            // CuPy captures on blocking streams too, during which not even the legacy one can be queried.
            let stream = ForeignStream { device, raw: raw as *mut c_void, is_permanent: false };
            // SAFETY: the stream is held until the free, and CuPy's own pool has the same rule for others.
            unsafe { preload::guest()?.alloc(stream, bytes) }.map(|pointer| pointer as usize)
        })?;
        Ok(Self { address, _stream: stream })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        crate::free(self.address as *mut c_void);
    }
}
