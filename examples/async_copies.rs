//! Copies that leave the host free: from ordinary memory, into a `Download`, and with pinned memory.

use gpu_device_manager::GpuDeviceManager;

const LEN: usize = 1 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    gpu_device_manager::init_logging();
    let gpu = GpuDeviceManager::instance();
    gpu.init_device()?;
    let stream = gpu.default_stream()?;
    let mut buffer = stream.alloc::<u32>(LEN)?;

    // Ordinary memory is staged, so it is ours again as soon as the call returns.
    let mut values = vec![1; LEN];
    gpu.copy_host_mem_to_device_async(&mut buffer, &values, &stream)?;
    values.fill(0);

    // A download owns its destination, and gets the values as they are at this point of the stream.
    let download = gpu.copy_device_mem_to_host_async(&buffer, &stream)?;

    // Pinned memory needs no staging. The host reaches it through guards, which wait for its copies.
    let mut pinned = stream.device().alloc_pinned::<u32>(LEN)?;
    pinned.write()?.fill(2);
    stream.copy(&mut buffer, &pinned)?;
    pinned.write()?.fill(0);
    stream.copy(&mut pinned, &buffer)?;

    if *download.wait()? != vec![1; LEN] || *pinned.read()? != vec![2; LEN] {
        return Err("a copy delivered the wrong values".into());
    }
    println!("both round trips of {LEN} values are correct");

    drop((buffer, pinned));
    Ok(gpu.release_device()?)
}
