//! Functions of cuBLAS and cuBLASLt, which the loader binds in place of NVIDIA's.
//!
//! Each reads its call and [offers](offer) it to the library. A call that is not taken, for whatever
//! reason, goes to the real function with its arguments untouched.
#![cfg(target_os = "linux")]
#![allow(non_snake_case)]

pub mod alias;
mod cublas;
mod handle;
mod lt;
mod operand;
mod product;
mod real;
pub mod report;
mod shape;
mod triangular;

use std::cell::Cell;
use std::env;
use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{LazyLock, Once};

use manager::kernel::Precision;
use manager::{Config, Error, ErrorKind, GpuDeviceManager, Pod, Stream};

pub use self::real::is_cublas_loaded;
use self::shape::{Routine, Shape};

type Raw = *mut c_void;

// As in cuBLAS's headers.
const STATUS_SUCCESS: i32 = 0;
const STATUS_NOT_INITIALIZED: i32 = 1;
const STATUS_EXECUTION_FAILED: i32 = 13;
const REAL_32F: i32 = 0;
const COMPLEX_32F: i32 = 4;
const COMPUTE_32F: i32 = 68;
const COMPUTE_32F_FAST_TF32: i32 = 77;

/// 512³. cuBLAS takes about as long for a smaller product as the host takes to queue it.
const LEAST_MULTIPLICATIONS: i64 = 1 << 27;

/// Why a call is left to cuBLAS.
type Reason = &'static str;

const NOT_FP32: Reason = "it is not in FP32";
const ASKS_FOR_TF32: Reason = "the program asks for TF32";
const UNREADABLE: Reason = "its arguments are not valid";

fn require(condition: bool, otherwise: Reason) -> Result<(), Reason> {
    if condition { Ok(()) } else { Err(otherwise) }
}

fn check_compute_type(compute: i32) -> Result<(), Reason> {
    require(compute != COMPUTE_32F_FAST_TF32, ASKS_FOR_TF32)?;
    require(compute == COMPUTE_32F, "the program asks for another compute type")
}

/// # Safety
/// `at` is null, or a `T` on the host.
unsafe fn scalar<T: Pod>(at: *const c_void) -> Result<T, Reason> {
    require(!at.is_null(), UNREADABLE)?;
    // SAFETY: as above.
    Ok(unsafe { at.cast::<T>().read_unaligned() })
}

/// Whether a test has asked for calls of every size to be taken, on any device.
fn is_forced() -> bool {
    // Without the variable, the library's settings must not be read this early.
    static IS_FORCED: LazyLock<bool> = LazyLock::new(|| {
        env::var_os("GPU_MANAGER_SPLIT_BLOCK").is_some()
            && Config::from_env().is_ok_and(|config| config.get_split_block() > Some(0))
    });
    *IS_FORCED
}

/// What the environment says, as of the first large product.
static SETTINGS: LazyLock<Result<(), Reason>> = LazyLock::new(|| {
    manager::init_logging();
    let is_tf32_forced = env::var("NVIDIA_TF32_OVERRIDE").is_ok_and(|value| value.trim() == "1");
    require(!is_tf32_forced, "NVIDIA_TF32_OVERRIDE asks for TF32")?;
    // A bad setting shows when the device is opened.
    let precision = Config::from_env().ok().and_then(|config| config.get_sgemm_precision());
    require(precision != Some(Precision::Full), "GPU_MANAGER_SGEMM is full")
});

enum Declined {
    Because(Reason),
    Failed(Error),
}

impl From<Reason> for Declined {
    fn from(reason: Reason) -> Self {
        Self::Because(reason)
    }
}

impl From<Error> for Declined {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What a call asks for.
trait Work {
    /// Queues it in split precision.
    ///
    /// # Safety
    /// Its matrices are device memory that it may use in the stream's order.
    unsafe fn queue(&self, stream: &Stream) -> Result<(), Declined>;
}

thread_local! {
    /// The library's own calls of cuBLAS can come to us, and are not the program's.
    static IS_QUEUEING: Cell<bool> = const { Cell::new(false) };
}

/// Queues the work that `read` finds. It gives the call's status, or `None` to leave the call to cuBLAS.
///
/// # Safety
/// The work and the stream are those of a call of cuBLAS.
unsafe fn offer<W: Work>(
    shape: Shape,
    read: impl FnOnce() -> Result<(W, Raw), Reason>,
) -> Option<i32> {
    if IS_QUEUEING.get() {
        return None;
    } else if shape.multiplications() < LEAST_MULTIPLICATIONS && !is_forced() {
        report::declined(shape, &"it is too small to gain");
        return None;
    }
    // Whether a routine of several steps may have queued some.
    let mut has_begun = false;
    let attempt = || {
        let settings = *SETTINGS;
        let (work, stream) = read()?;
        settings?;
        let device = GpuDeviceManager::instance().device_of_thread()?;
        // SAFETY: cuBLAS would use the same memory, on the same stream.
        unsafe {
            let stream = if alias::has_user() {
                device.borrow_stream_without_graph_memory(stream)?
            } else {
                device.borrow_stream(stream)?
            };
            has_begun = shape.routine != Routine::Sgemm;
            work.queue(&stream)
        }
    };
    IS_QUEUEING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(attempt));
    IS_QUEUEING.set(false);
    match outcome {
        Ok(Ok(())) => {
            report::taken(shape);
            return Some(STATUS_SUCCESS);
        }
        // cuBLAS would start from an operand that some of the steps have overwritten.
        Ok(Err(Declined::Failed(error)))
            if has_begun && matches!(error.kind(), ErrorKind::DeviceLost { .. }) =>
        {
            log::error!("{shape} has failed part of the way: {error}");
            return Some(STATUS_EXECUTION_FAILED);
        }
        Err(_) if has_begun => return Some(STATUS_EXECUTION_FAILED),
        Ok(Err(Declined::Because(reason))) => report::declined(shape, &reason),
        Ok(Err(Declined::Failed(error))) => explain(shape, error.kind()),
        Err(_) => report::declined(shape, &"the library has panicked"),
    }
    None
}

fn explain(shape: Shape, cause: &ErrorKind) {
    match cause {
        // The library's own products in full precision can come through here.
        ErrorKind::Reentered { .. } => {}
        ErrorKind::Unsupported { what, .. } => report::declined(shape, what),
        ErrorKind::InvalidArgument { .. } => report::declined(shape, cause),
        _ => {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| log::warn!("a product is left to cuBLAS: {cause}"));
            if matches!(cause, ErrorKind::OutOfMemory { .. }) {
                // The message has figures that differ from call to call.
                report::declined(shape, &"there is no room for its scratch memory");
            } else {
                report::declined(shape, cause);
            }
        }
    }
}

/// Defines a function of cuBLAS. Its body gets the caller's version of cuBLAS, and gives a status if it
/// has taken the call.
macro_rules! interpose {
    ($library:ident, $version:ident, fn $name:ident($($argument:ident: $type:ty),* $(,)?) $take:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            let name = $crate::real::name_of!($name);
            let $version = $crate::real::Version::of_caller(&$crate::real::$library, name);
            // SAFETY: the caller vouches for the arguments, as it does to cuBLAS.
            unsafe {
                if let Some(status) = $take {
                    return status;
                }
                let real = $crate::real::real!($version, $library, $name($($type),*));
                real.map_or($crate::STATUS_NOT_INITIALIZED, |real| real($($argument),*))
            }
        }
    };
}
use interpose;
