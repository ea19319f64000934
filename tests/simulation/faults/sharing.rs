//! A program that shares its device: offload, spilling, buffers of other processes, and partitions.

use std::os::unix::net::UnixStream;

use gpu_device_manager::{
    AllocatorMode, Config, ErrorKind, GpuDeviceManager, OffloadableBuffer, Result, Stream,
};

use super::script::expect;

/// Two pages of 4 KiB.
const LEN: usize = 2048;

pub fn config() -> Config {
    let config = Config::default().allocator(AllocatorMode::Pages).pinned_limit(8 << 10);
    config.host_memory(4 << 20).memory_limit(256 << 10).spill_limit(1 << 20)
}

pub fn run(gpu: &GpuDeviceManager) -> Result<()> {
    gpu.init_device()?;
    let (one, rest) = gpu.device(0)?.partition(1)?;
    let (first, second) = (one.create_stream()?, rest.create_stream()?);
    offload(&first, &second)?;
    share(&first, &second)?;
    spill(&first, &second)?;
    gpu.release_device()
}

/// A move that fails loses nothing, unless it loses the device.
fn checked_move(buffer: &mut OffloadableBuffer<f32>, reader: &Stream, value: f32) -> Result<()> {
    let was_offloaded = buffer.is_offloaded();
    let moved = if was_offloaded { buffer.prefetch() } else { buffer.offload() };
    assert_eq!(buffer.is_offloaded() == was_offloaded, moved.is_err());
    expect(reader, &buffer.slice(LEN - 2..)?, &[value; 2]).and(moved)
}

fn offload(first: &Stream, second: &Stream) -> Result<()> {
    let mut buffer = first.device().alloc_offloadable::<f32>(LEN)?;
    first.fill(&mut buffer, 1.0)?;
    checked_move(&mut buffer, second, 1.0)?;
    first.fill(&mut buffer, 2.0)?;
    (0..3).try_for_each(|_| checked_move(&mut buffer, second, 2.0))?;
    first.fill(&mut buffer, 3.0)?;
    checked_move(&mut buffer, second, 3.0)?;
    // While another is prefetched, its pages are kept from one move to the next.
    let mut other = first.device().alloc_offloadable::<f32>(LEN)?;
    (0..2).try_for_each(|_| checked_move(&mut other, second, 0.0))?;
    (0..2).try_for_each(|_| checked_move(&mut buffer, second, 3.0))?;
    // It is dropped under its prefetch.
    buffer.prefetch()
}

fn share(first: &Stream, second: &Stream) -> Result<()> {
    let device = first.device();
    let mut buffer = device.alloc_shareable::<f32>(2)?;
    first.fill(&mut buffer.slice_mut(..1)?, 4.0)?;
    let frozen = match buffer.freeze() {
        Ok(frozen) => frozen,
        Err(rejected) if matches!(rejected.error.kind(), ErrorKind::DeviceLost { .. }) => {
            return Err(rejected.error);
        }
        // It is still writable.
        Err(mut rejected) => {
            second.fill(&mut rejected.value.slice_mut(..1)?, 4.0)?;
            rejected.value.freeze()?
        }
    };
    let (sender, receiver) = UnixStream::pair().unwrap();
    frozen.send(&sender)?;
    drop(frozen);
    // SAFETY: the other end is ours.
    expect(second, &unsafe { device.receive(&receiver) }?, &[4.0, 0.0])
}

fn spill(first: &Stream, second: &Stream) -> Result<()> {
    let _filler = first.alloc::<u8>(256 << 10)?;
    let mut spilled = first.alloc::<f32>(LEN)?;
    second.fill(&mut spilled, 5.0)?;
    let mut grown = first.device().alloc_growable::<f32>(LEN)?;
    grown.grow(LEN)?;
    first.copy(&mut grown, &spilled)?;
    drop(spilled);
    let (graph, y) = first.capture(|s| {
        let mut y = s.alloc(LEN)?;
        s.copy(&mut y, &grown).map(|()| y)
    })?;
    graph.replay(&first.fork()?)?;
    expect(second, &y.slice(LEN - 2..)?, &[5.0; 2])
}
