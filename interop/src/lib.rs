//! A C library over gpu-device-manager, which `test_torch.py` loads beside PyTorch.
//!
//! Streams and buffers cross as boxes, and a buffer is always of bytes. Each function gives its
//! result through its last argument, and returns null or an error's text.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::time::Duration;
use std::{ptr, slice, thread};

use gpu_device_manager::interop::dlpack::{self, Abi};
use gpu_device_manager::kernel::{self, bf16, f16};
use gpu_device_manager::{Backend, DeviceBuffer, GpuDeviceManager, Stream};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Buffer = DeviceBuffer<u8>;
/// Null, or an error's text, which lasts until the thread's next error.
type Status = *const c_char;
type Out<'a, T> = &'a mut Option<Box<T>>;

fn gpu() -> &'static GpuDeviceManager {
    GpuDeviceManager::instance()
}

fn status(work: impl FnOnce() -> Result<()>) -> Status {
    thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());
    let Err(error) = work() else { return ptr::null() };
    MESSAGE.set(CString::new(error.to_string()).unwrap_or_default());
    MESSAGE.with_borrow(|message| message.as_ptr())
}

fn give<T>(out: Out<'_, T>, make: impl FnOnce() -> Result<T>) -> Status {
    status(|| make().map(|value| *out = Some(Box::new(value))))
}

fn abi(is_versioned: bool) -> Abi {
    if is_versioned { Abi::Versioned } else { Abi::Legacy }
}

/// Evaluates `$body` with `$T` as the type that PyTorch calls `$name`.
macro_rules! with_type {
    ($name:expr, $T:ident => $body:expr) => {
        with_type!($name, $T, $body; "uint8" u8, "int8" i8, "int16" i16, "int32" i32, "int64" i64,
            "float16" f16, "bfloat16" bf16, "float32" f32, "float64" f64)
    };
    ($name:expr, $T:ident, $body:expr; $($text:literal $type:ty),*) => {
        match $name.to_str()? {
            $($text => {
                type $T = $type;
                $body
            })*
            other => return Err(format!("no element type is named {other}").into()),
        }
    };
}

#[unsafe(no_mangle)]
extern "C" fn gdm_init(is_cuda: &mut bool) -> Status {
    gpu_device_manager::init_logging();
    status(|| {
        *is_cuda = gpu().backend()? == Backend::Cuda;
        Ok(gpu().init_device()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdm_release() -> Status {
    status(|| Ok(gpu().release_device()?))
}

#[unsafe(no_mangle)]
extern "C" fn gdm_in_use(bytes: &mut u64) -> Status {
    status(|| Ok(gpu().device(0)?.stats().map(|stats| *bytes = stats.in_use)?))
}

#[unsafe(no_mangle)]
extern "C" fn gdm_create_stream(out: Out<'_, Stream>) -> Status {
    give(out, || Ok(gpu().create_stream()?))
}

/// # Safety
/// As for `Device::borrow_stream`.
#[unsafe(no_mangle)]
unsafe extern "C" fn gdm_borrow_stream(raw: *mut c_void, out: Out<'_, Stream>) -> Status {
    // SAFETY: the caller vouches for the stream.
    give(out, || Ok(unsafe { gpu().device(0)?.borrow_stream(raw) }?))
}

#[unsafe(no_mangle)]
extern "C" fn gdm_drop_stream(_: Option<Box<Stream>>) -> Status {
    ptr::null()
}

#[unsafe(no_mangle)]
extern "C" fn gdm_raw_stream(stream: &Stream, raw: &mut *mut c_void) -> Status {
    status(|| Ok(stream.as_raw().map(|pointer| *raw = pointer)?))
}

#[unsafe(no_mangle)]
extern "C" fn gdm_synchronize(stream: &Stream) -> Status {
    status(|| Ok(stream.synchronize()?))
}

#[unsafe(no_mangle)]
extern "C" fn gdm_is_idle(stream: &Stream, is_idle: &mut bool) -> Status {
    status(|| Ok(stream.is_idle().map(|answer| *is_idle = answer)?))
}

/// Holds up the stream, but not the caller.
#[unsafe(no_mangle)]
extern "C" fn gdm_stall(stream: &Stream, milliseconds: u64) -> Status {
    status(|| Ok(stream.callback(move || thread::sleep(Duration::from_millis(milliseconds)))?))
}

#[unsafe(no_mangle)]
extern "C" fn gdm_alloc(stream: &Stream, bytes: usize, out: Out<'_, Buffer>) -> Status {
    give(out, || Ok(stream.alloc(bytes)?))
}

#[unsafe(no_mangle)]
extern "C" fn gdm_drop_buffer(_: Option<Box<Buffer>>) -> Status {
    ptr::null()
}

/// Gives the buffer's address, and makes `stream` wait for the work that writes it.
#[unsafe(no_mangle)]
extern "C" fn gdm_address(stream: &Stream, buffer: &Buffer, address: &mut *mut c_void) -> Status {
    // SAFETY: no work is queued, and the address is only compared.
    status(|| Ok(unsafe { stream.enqueue().read(buffer).run(|raw| *address = raw.pointers()[0]) }?))
}

#[unsafe(no_mangle)]
extern "C" fn gdm_fill(stream: &Stream, buffer: &mut Buffer, value: i32) -> Status {
    status(|| Ok(stream.fill(&mut *buffer.cast_mut()?, value)?))
}

#[unsafe(no_mangle)]
extern "C" fn gdm_copy(stream: &Stream, dst: &mut Buffer, src: &Buffer) -> Status {
    status(|| Ok(stream.copy(dst, src)?))
}

/// `c = a * a`, for `f32` matrices of `side` rows and columns.
#[unsafe(no_mangle)]
extern "C" fn gdm_square(stream: &Stream, c: &mut Buffer, a: &Buffer, side: usize) -> Status {
    status(|| {
        let (a, mut c) = (a.cast()?, c.cast_mut()?);
        let a = a.matrix(side, side)?;
        Ok(kernel::sgemm(stream, 1.0, a, a, 0.0, c.matrix_mut(side, side)?)?)
    })
}

/// # Safety
/// `src` is as many bytes as the buffer has.
#[unsafe(no_mangle)]
unsafe extern "C" fn gdm_write(stream: &Stream, buffer: &mut Buffer, src: *const u8) -> Status {
    // SAFETY: as above.
    let src = unsafe { slice::from_raw_parts(src, buffer.len()) };
    status(|| Ok(stream.upload_into(buffer, src)?))
}

/// # Safety
/// `dst` is `len` writable bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn gdm_read(buffer: &Buffer, len: usize, dst: *mut u8) -> Status {
    // SAFETY: as above.
    let dst = unsafe { slice::from_raw_parts_mut(dst, len) };
    status(|| Ok(gpu().copy_device_mem_to_host(dst, buffer)?))
}

/// Tells Python that wrapped memory is no longer needed.
struct Owner(extern "C" fn());

impl Drop for Owner {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// # Safety
/// As for `Stream::wrap_memory`, with the memory alive until `on_drop` is called.
#[unsafe(no_mangle)]
unsafe extern "C" fn gdm_wrap(
    stream: &Stream,
    pointer: *mut u8,
    bytes: usize,
    on_drop: extern "C" fn(),
    out: Out<'_, Buffer>,
) -> Status {
    // SAFETY: the caller vouches for the memory.
    give(out, || Ok(unsafe { stream.wrap_memory(pointer, bytes, Owner(on_drop)) }?))
}

/// Gives the buffer, and in `shape` the tensor's sizes followed by -1.
///
/// # Safety
/// As for `dlpack::import`, and `dtype` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn gdm_import(
    stream: &Stream,
    managed: *mut c_void,
    is_versioned: bool,
    dtype: *const c_char,
    shape: &mut [i64; 8],
    out: Out<'_, Buffer>,
) -> Status {
    give(out, || {
        // SAFETY: the caller vouches for the name and the tensor.
        let (buffer, sizes) = unsafe {
            with_type!(CStr::from_ptr(dtype), T => {
                let (buffer, sizes) = dlpack::import::<T>(stream, managed, abi(is_versioned))?;
                (buffer.into_cast()?, sizes)
            })
        };
        *shape = std::array::from_fn(|axis| sizes.get(axis).map_or(-1, |&size| size as i64));
        Ok(buffer)
    })
}

/// Takes the buffer, even if it fails.
///
/// # Safety
/// As for `dlpack::export`; `dtype` is a C string, and `shape` has `dimensions` sizes.
#[unsafe(no_mangle)]
unsafe extern "C" fn gdm_export(
    buffer: Box<Buffer>,
    consumer: &Stream,
    is_versioned: bool,
    dtype: *const c_char,
    shape: *const usize,
    dimensions: usize,
    managed: &mut *mut c_void,
) -> Status {
    status(|| {
        // SAFETY: the caller vouches for the name, the shape and the receiver.
        *managed = unsafe {
            let shape = slice::from_raw_parts(shape, dimensions);
            with_type!(CStr::from_ptr(dtype), T => {
                dlpack::export(buffer.into_cast::<T>()?, shape, consumer, abi(is_versioned))?
            })
        };
        Ok(())
    })
}
