//! How the larger examples start and end.
//!
//! They print with `anstream`'s macros. The standard ones panic once the reader has gone, as `head` does.

use std::path::Path;
use std::process::ExitCode;

use anstream::eprintln;
use gpu_device_manager::GpuDeviceManager;

pub type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Starts any error of `work` with the path that it is about.
#[allow(dead_code, reason = "not every example opens files")]
pub fn about<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|cause| format!("{}: {cause}", path.display()).into())
}

/// Runs `example`, and releases the device once its buffers are gone. A failure is one line.
pub fn run(example: impl FnOnce(&GpuDeviceManager) -> Result<()>) -> ExitCode {
    gpu_device_manager::init_logging();
    let gpu = GpuDeviceManager::instance();
    let result = example(gpu);
    match result.and(gpu.release_device().map_err(Into::into)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}: {error}", env!("CARGO_CRATE_NAME"));
            ExitCode::FAILURE
        }
    }
}
