//! Owners for the driver's and cuBLAS's objects, which add nothing to the calls that are timed.

use std::sync::Arc;
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use cudarc::cublas::{CudaBlas, sys as blas};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, result, sys};
use gpu_device_manager::Pod;

use crate::product::Shape;

/// What NVIDIA recommends for Hopper.
pub const WORKSPACE: usize = 32 << 20;

/// A non-blocking stream of device 0's primary context, which becomes current on this thread.
pub fn stream() -> Result<Arc<CudaStream>> {
    Ok(CudaContext::new(0)?.new_stream()?)
}

#[inline]
pub fn synchronize(stream: &CudaStream) -> Result<()> {
    // SAFETY: the stream is alive.
    Ok(unsafe { sys::cuStreamSynchronize(stream.cu_stream()) }.result()?)
}

pub fn capture(stream: &Arc<CudaStream>, issue: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let issued = issue();
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
    issued?;
    graph?.context("the capture is empty")
}

pub fn versions() -> Result<String> {
    // SAFETY: this loads NVIDIA's libraries, whose absence would make cudarc panic later.
    let is_present = unsafe { sys::is_culib_present() && blas::is_culib_present() };
    ensure!(is_present, "cudarc cannot load the driver or cuBLAS");
    let handle = CudaBlas::new(stream()?)?;
    let mut driver = 0;
    let mut cublas = 0;
    // SAFETY: the handle is alive, and each call writes one integer.
    unsafe {
        sys::cuDriverGetVersion(&mut driver).result()?;
        blas::cublasGetVersion_v2(*handle.handle(), &mut cublas).result()?;
    }
    Ok(format!(
        "driver for CUDA {}.{}; cuBLAS {}.{}.{}; cudarc 0.19",
        driver / 1000,
        driver % 1000 / 10,
        cublas / 10000,
        cublas / 100 % 100,
        cublas % 100
    ))
}

/// Device memory from `cuMemAlloc`.
pub struct Memory {
    pub address: sys::CUdeviceptr,
    bytes: usize,
}

impl Memory {
    /// Zeroed memory.
    pub fn new(stream: &CudaStream, bytes: usize) -> Result<Self> {
        // SAFETY: the memory is set before it is read.
        let memory = Self { address: unsafe { result::malloc_sync(bytes) }?, bytes };
        memory.clear(stream)?;
        Ok(memory)
    }

    pub fn holding<T: Pod>(stream: &CudaStream, values: &[T]) -> Result<Self> {
        let memory = Self::new(stream, size_of_val(values))?;
        memory.write(stream, values)?;
        Ok(memory)
    }

    pub fn clear(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: the range is the allocation.
        unsafe { result::memset_d8_async(self.address, 0, self.bytes, stream.cu_stream()) }?;
        synchronize(stream)
    }

    /// Copies `values` to the start, and waits.
    pub fn write<T: Pod>(&self, stream: &CudaStream, values: &[T]) -> Result<()> {
        ensure!(size_of_val(values) <= self.bytes, "a copy past the end of a buffer");
        // SAFETY: the range was checked, and `values` is borrowed until the copy is done.
        unsafe { result::memcpy_htod_async(self.address, values, stream.cu_stream()) }?;
        synchronize(stream)
    }

    /// Copies the elements from `start` on into `values`, and waits.
    pub fn read<T: Pod>(&self, stream: &CudaStream, start: usize, values: &mut [T]) -> Result<()> {
        let offset = start * size_of::<T>();
        ensure!(offset + size_of_val(values) <= self.bytes, "a copy past the end of a buffer");
        // SAFETY: the range was checked, and `values` is borrowed until the copy is done.
        unsafe {
            result::memcpy_dtoh_async(values, self.address + offset as u64, stream.cu_stream())
        }?;
        synchronize(stream)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and this call waits for the work on it.
        _ = unsafe { result::free_sync(self.address) };
    }
}

/// Cached, pinned host memory from `cuMemHostAlloc`.
pub struct Pinned<T>(*mut T, usize);

// SAFETY: it owns its memory, as a `Vec` does.
unsafe impl<T: Send> Send for Pinned<T> {}

impl<T: Pod> Pinned<T> {
    pub fn holding(values: &[T]) -> Result<Self> {
        // SAFETY: the new memory is aligned to a page and has room for `values`.
        unsafe {
            let start = result::malloc_host(size_of_val(values), 0)?.cast();
            ptr::copy_nonoverlapping(values.as_ptr(), start, values.len());
            Ok(Self(start, values.len()))
        }
    }
}

impl<T> AsMut<[T]> for Pinned<T> {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: the memory is ours and initialised.
        unsafe { slice::from_raw_parts_mut(self.0, self.1) }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and this call waits for the work on it.
        _ = unsafe { result::free_host(self.0.cast()) };
    }
}

/// A cuBLAS handle that is bound to one stream and has its own workspace.
pub struct Blas {
    handle: CudaBlas,
    _workspace: Memory,
}

impl Blas {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let handle = CudaBlas::new(stream.clone())?;
        let workspace = Memory::new(stream, WORKSPACE)?;
        // SAFETY: the workspace outlives the handle.
        unsafe { blas::cublasSetWorkspace_v2(*handle.handle(), workspace.address as _, WORKSPACE) }
            .result()?;
        Ok(Self { handle, _workspace: workspace })
    }

    pub fn raw(&self) -> blas::cublasHandle_t {
        *self.handle.handle()
    }

    /// # Safety
    /// The memory holds `shape`'s operands, and other streams' work on it is ordered.
    #[inline]
    pub unsafe fn sgemm(&self, shape: Shape, a: &Memory, b: &Memory, c: &Memory) -> Result<()> {
        let call = config(shape);
        // SAFETY: the caller vouches for the memory.
        let status = unsafe {
            blas::cublasSgemm_v2(
                *self.handle.handle(),
                call.transa,
                call.transb,
                call.m,
                call.n,
                call.k,
                &call.alpha,
                a.address as _,
                call.lda,
                b.address as _,
                call.ldb,
                &call.beta,
                c.address as _,
                call.ldc,
            )
        };
        Ok(status.result()?)
    }
}

/// cuBLAS's arguments for dense operands.
#[inline]
pub fn config(shape: Shape) -> cudarc::cublas::GemmConfig<f32> {
    use blas::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
    let [m, n, k] = [shape.m, shape.n, shape.k].map(|size| size as i32);
    let (transa, lda) = if shape.transpose_a { (CUBLAS_OP_T, k) } else { (CUBLAS_OP_N, m) };
    let (transb, ldb) = if shape.transpose_b { (CUBLAS_OP_T, n) } else { (CUBLAS_OP_N, k) };
    cudarc::cublas::GemmConfig { transa, transb, m, n, k, alpha: 1.0, lda, ldb, beta: 0.0, ldc: m }
}
