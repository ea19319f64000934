//! The smallest whole program: it multiplies a matrix by its transpose, with or without a GPU.

use gpu_device_manager::{GpuDeviceManager, Result, kernel};

fn main() -> Result<()> {
    gpu_device_manager::init_logging();
    let gpu = GpuDeviceManager::instance();
    gpu.init_device()?;
    let stream = gpu.default_stream()?;

    let mut a = stream.alloc::<f32>(6)?;
    let mut c = stream.alloc::<f32>(4)?;
    gpu.copy_host_mem_to_device_async(&mut a, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &stream)?;

    // c = 1.0 * a * aᵀ + 0.0 * c
    kernel::sgemm(&stream, 1.0, a.matrix(2, 3)?, a.matrix(2, 3)?.t(), 0.0, c.matrix_mut(2, 2)?)?;

    let mut product = [0.0; 4];
    gpu.copy_device_mem_to_host(&mut product, &c)?;
    println!("{product:?}");
    drop((a, c));
    gpu.release_device()
}
