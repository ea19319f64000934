//! Memory for PyTorch, through its `CUDAPluggableAllocator`.
//!
//! That class takes [`hooks`] for some of an allocator's jobs. For the others it throws, so
//! [`install_torch`] gives our instance a table of virtual functions in which some are replaced. The rest
//! are reached only from Python, and `_torch.py` sees to them.
//!
//! Its methods that allocate and free are replaced too. They would keep a second table of all allocations,
//! which costs a step of small operations over 1%.

mod cxx;

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use manager::ErrorKind;
use manager::guest::{ForeignStream, Guest};
use pyo3::prelude::*;

use self::cxx::{DataPtr, Torch};
use crate::{Error, gpu};

type Raw = *mut c_void;

/// `c10::MempoolId_t`.
#[repr(C)]
struct PoolId(u64, u64);

/// Runs the body of a hook, and turns its failure into a C++ exception. PyTorch checks no result.
fn or_throw<R>(body: impl FnOnce(&Guest<'_>) -> manager::Result<R>) -> R {
    match panic::catch_unwind(AssertUnwindSafe(|| body(preload::guest()?))) {
        Ok(Ok(result)) => result,
        Ok(Err(error)) => match error.kind() {
            // Programs look for these first words, and then try a smaller batch.
            kind @ ErrorKind::OutOfMemory { .. } => Torch::installed()
                .throw_out_of_memory(&format!("CUDA out of memory. gpu_device_manager: {kind}")),
            kind => Torch::installed().throw(&format!("gpu_device_manager: {kind}")),
        },
        Err(_) => Torch::installed().throw("gpu_device_manager: a panic: see standard error"),
    }
}

/// PyTorch's default stream is the legacy one, and its captures are on non-blocking streams.
fn stream(device: i32, raw: Raw) -> ForeignStream {
    ForeignStream { device: device as u32, raw, is_permanent: raw.is_null() }
}

unsafe extern "C-unwind" fn alloc(bytes: usize, device: i32, raw: Raw) -> Raw {
    match bytes {
        0 => ptr::null_mut(),
        // SAFETY: PyTorch never destroys its streams, and has the same rule for their use of memory.
        _ => or_throw(|guest| unsafe { guest.alloc(stream(device, raw), bytes) }),
    }
}

extern "C" fn delete(pointer: Raw) {
    if !pointer.is_null() {
        _ = panic::catch_unwind(|| crate::free(pointer));
    }
}

extern "C" fn free(pointer: Raw, _bytes: usize, _device: i32, _stream: Raw) {
    delete(pointer);
}

unsafe extern "C-unwind" fn record_stream(pointer: Raw, raw: Raw) {
    or_throw(|guest| match guest.device_of(pointer) {
        // SAFETY: as in `alloc`.
        Some(device) => unsafe { guest.record_stream(pointer, stream(device as i32, raw)) },
        None => Ok(()),
    });
}

extern "C-unwind" fn empty_cache() {
    or_throw(|guest| guest.trim());
}

/// The last argument tells which streams are of the capture. The driver tells us that too.
extern "C-unwind" fn begin_pool(device: i32, PoolId(first, second): PoolId, _filter: Raw) {
    or_throw(|guest| guest.begin_pool(device as u32, [first, second]));
}

extern "C-unwind" fn end_pool(device: i32, PoolId(first, second): PoolId) {
    or_throw(|guest| guest.end_pool(device as u32, [first, second]));
}

/// It runs in a destructor, and fails only where nothing is allocated any more.
extern "C" fn release_pool(device: i32, PoolId(first, second): PoolId) {
    _ = preload::guest().and_then(|guest| guest.release_pool(device as u32, [first, second]));
}

/// The address of each hook, under the name of the method that sets it.
pub(crate) fn hooks() -> [(&'static str, usize); 7] {
    [
        ("alloc", alloc as *const ()),
        ("free", free as _),
        ("set_record_stream_fn", record_stream as _),
        ("set_reset_fn", empty_cache as _),
        ("set_begin_allocate_to_pool", begin_pool as _),
        ("set_end_allocate_to_pool_fn", end_pool as _),
        ("set_release_pool", release_pool as _),
    ]
    .map(|(name, function)| (name, function as usize))
}

unsafe extern "C-unwind" fn allocate(_this: Raw, bytes: usize) -> DataPtr {
    let torch = Torch::installed();
    let device = torch.current_device();
    // SAFETY: the stream is one of PyTorch's.
    let pointer = unsafe { alloc(bytes, device.into(), torch.current_stream(device)) };
    DataPtr::new(pointer, delete, device)
}

unsafe extern "C-unwind" fn raw_alloc(this: Raw, bytes: usize) -> Raw {
    // SAFETY: as there.
    unsafe { allocate(this, bytes) }.data
}

unsafe extern "C-unwind" fn raw_alloc_with_stream(_this: Raw, bytes: usize, raw: Raw) -> Raw {
    // SAFETY: the caller vouches for the stream.
    unsafe { alloc(bytes, Torch::installed().current_device().into(), raw) }
}

extern "C" fn raw_delete(_this: Raw, pointer: Raw) {
    delete(pointer);
}

extern "C" fn raw_deleter(_this: Raw) -> extern "C" fn(Raw) {
    delete
}

/// The most that one allocation could have. `cudnn.benchmark` tries no algorithm that needs more.
extern "C-unwind" fn cache_info(_this: Raw, device: i8, largest: &mut usize) {
    let stats = or_throw(|guest| guest.stats(device as u32));
    let room = stats.free + stats.reserved.saturating_sub(stats.in_use);
    *largest = room.min(stats.limit.saturating_sub(stats.in_use)) as usize;
}

extern "C-unwind" fn reset_peak_stats(_this: Raw, device: i8) {
    or_throw(|_| gpu().device(device as u32)?.reset_peaks());
}

/// No totals are kept for PyTorch.
extern "C" fn reset_accumulated_stats(_this: Raw, _device: i8) {}

/// Call once our allocator is PyTorch's current one. `library` is the file of `torch._C`.
#[pyfunction]
pub(crate) fn install_torch(library: std::path::PathBuf) -> PyResult<()> {
    let methods = [
        ("allocate", allocate as *const ()),
        ("raw_alloc", raw_alloc as _),
        ("raw_alloc_with_stream", raw_alloc_with_stream as _),
        ("raw_delete", raw_delete as _),
        ("raw_deleter", raw_deleter as _),
        ("cacheInfo", cache_info as _),
        ("resetPeakStats", reset_peak_stats as _),
        ("resetAccumulatedStats", reset_accumulated_stats as _),
    ];
    // SAFETY: each function has the signature of its method.
    unsafe { Torch::install(&library, &methods) }.map_err(|cause| {
        Error::new_err(format!(
            "this build of PyTorch cannot take our allocator: {cause}; run with --no-memory, or enable(memory=False)"
        ))
    })
}
