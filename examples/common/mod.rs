//! How the larger examples start and end.

use std::process::ExitCode;

use gpu_device_manager::GpuDeviceManager;

pub type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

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
