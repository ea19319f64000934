//! Two streams share a buffer without an event: the library inserts the waits.

use gpu_device_manager::GpuDeviceManager;

const LEN: usize = 1 << 18;
const ROUNDS: u32 = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    gpu_device_manager::init_logging();
    let gpu = GpuDeviceManager::instance();
    gpu.init_device()?;
    let (producer, consumer) = (gpu.create_stream()?, gpu.create_stream()?);

    let mut shared = producer.alloc::<u32>(LEN)?;
    let mut downloads = Vec::new();
    for round in 0..ROUNDS {
        producer.fill(&mut shared, round)?; // Waits for the last round's read.
        downloads.push(consumer.download(&shared)?); // Waits for this round's write.
    }
    // Even this needs no wait: the memory is reused only after the work that is queued on it.
    drop(shared);

    for (round, download) in (0..).zip(downloads) {
        if *download.wait()? != vec![round; LEN] {
            return Err(format!("round {round} read another round's values").into());
        }
    }
    let waits = producer.device().stats()?.waits;
    println!("all {ROUNDS} rounds are correct, with {waits} waits inserted");
    Ok(gpu.release_device()?)
}
