//! A GPU's free memory, from NVML. The driver's own call would need a context on every GPU.

use std::ffi::{CString, c_char, c_void};
use std::ptr;

use super::library::functions;
use super::status::{failure, text_at};
use crate::error::Result;

functions! {
    Nvml from "NVML" in ["libnvidia-ml.so.1".to_owned()];
    nvmlInit_v2() -> i32;
    nvmlShutdown() -> i32;
    nvmlErrorString(i32) -> *const c_char;
    nvmlDeviceGetHandleByUUID(*const c_char, *mut *mut c_void) -> i32;
    nvmlDeviceGetMemoryInfo(*mut c_void, *mut [u64; 3]) -> i32;
}

pub(super) fn free_memory(uuid: &str) -> Result<u64> {
    let (nvml, uuid) = (Nvml::get()?, CString::new(uuid).unwrap_or_default());
    let (mut device, mut total_free_used) = (ptr::null_mut(), [0; 3]);
    // SAFETY: the pointers are to live values of the types that the calls take.
    unsafe {
        let check = |function, code| match code {
            0 => Ok(()),
            _ => Err(failure(function, code, text_at((nvml.nvmlErrorString)(code)), false)),
        };
        check("nvmlInit", (nvml.nvmlInit_v2)())?;
        let found = check(
            "nvmlDeviceGetHandleByUUID",
            (nvml.nvmlDeviceGetHandleByUUID)(uuid.as_ptr(), &mut device),
        )
        .and_then(|()| {
            check(
                "nvmlDeviceGetMemoryInfo",
                (nvml.nvmlDeviceGetMemoryInfo)(device, &mut total_free_used),
            )
        });
        (nvml.nvmlShutdown)();
        found.map(|()| total_free_used[1])
    }
}
