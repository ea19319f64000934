//! Handing a device's memory back for a while.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use bytesize::ByteSize;

use super::core::Saved;
use super::{Device, DeviceCore};
use crate::backend::Address;
use crate::error::{Error, Result};
use crate::memory::{Block, DeviceSlice, Region};
use crate::order::Ranges;
use crate::process::entry::api;
use crate::process::{self, deferred};
use crate::transfer;

/// A sleep that is being put together, from [`Device::sleep`].
#[must_use = "nothing happens until `run`"]
pub struct Sleep<'a> {
    device: &'a Device,
    kept: Vec<Region<'a>>,
}

impl Device {
    /// Starts to put the device to sleep: name the buffers to [`keep`](Sleep::keep), then
    /// [`run`](Sleep::run). It then gives back all memory that buffers and graphs have, until
    /// [`wake`](Self::wake) puts it back at the same addresses. So buffers, graphs and raw pointers
    /// stay valid. Meanwhile work and allocations are errors, and anything may be dropped.
    ///
    /// ```
    /// # use gpu_device_manager::{Config, GpuDeviceManager};
    /// # let gpu = GpuDeviceManager::new(Config::default());
    /// # let device = gpu.device(0)?;
    /// # let stream = device.default_stream()?;
    /// let (weights, _cache) = (stream.upload(&[1.5f32, 2.5])?, stream.alloc::<f32>(1 << 20)?);
    /// # if cfg!(target_os = "linux") {
    /// device.sleep().keep(&weights).run()?;
    /// assert_eq!(device.stats()?.reserved, 0);
    /// device.wake()?;
    /// # }
    /// assert_eq!(*stream.download(&weights)?.wait()?, [1.5, 2.5]);
    /// # Ok::<(), gpu_device_manager::Error>(())
    /// ```
    pub fn sleep(&self) -> Sleep<'_> {
        Sleep { device: self, kept: Vec::new() }
    }

    /// Whether the device sleeps, or is falling asleep or waking on another thread.
    pub fn is_asleep(&self) -> bool {
        self.core().context.is_asleep()
    }

    /// Ends a sleep, and does nothing if there is none. Buffers that were not kept have unspecified
    /// contents. If memory is short, the device sleeps on with nothing lost, and this can be tried again.
    #[track_caller]
    pub fn wake(&self) -> Result<()> {
        api("wake", || self.core().wake())
    }
}

impl<'a> Sleep<'a> {
    /// Keeps the contents of `slice` in ordinary host memory. Those of a buffer that was dropped while a
    /// graph holds it are always kept, as are exported buffers and the values that a capture has uploaded.
    pub fn keep<T: Pod>(mut self, slice: &'a DeviceSlice<T>) -> Self {
        self.kept.push(slice.region());
        self
    }

    /// Waits for all work on the device's streams, saves the contents, and gives the memory back. After
    /// a failure the device is awake, with nothing lost. Over fixed segments this is unsupported.
    #[track_caller]
    pub fn run(self) -> Result<()> {
        api("sleep", || self.device.core().sleep(&self.kept))
    }
}

impl fmt::Debug for Sleep<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sleep of {:?} that keeps {} buffers", self.device, self.kept.len())
    }
}

impl DeviceCore {
    fn sleep(&self, kept: &[Region<'_>]) -> Result<()> {
        let (context, allocator) = (&self.context, &self.memory.allocator);
        let mut sleeping = self.sleeping.lock();
        context.check_awake()?;
        if !allocator.has_pages() {
            return Err(Error::unsupported(
                "sleep over fixed segments, whose addresses cannot be kept",
            ));
        }
        for Region { block, .. } in kept {
            context.check_owner(&block.resource.context, block.is_pinned)?;
        }
        // Pinned memory stays, and so does another library's.
        let kept = kept.iter().map(|region| region.address..region.address + region.bytes);
        context.set_asleep(true);
        // Another thread may drop an orphan's graph, but its pages must stay until they have been read.
        let _pause = allocator.pause_releases();
        let saved = self.save(kept).inspect_err(|_| {
            // No buffer's history knows of the copies that were under way.
            _ = context.streams.drain();
            context.set_asleep(false);
        })?;
        let reserved = ByteSize(allocator.usage().reserved);
        allocator.release_all();
        let size = ByteSize(saved.iter().map(|(_, bytes)| bytes.len() as u64).sum());
        log::info!(
            "device {} sleeps: it gave {reserved} back, and keeps {size} on the host",
            context.id()
        );
        *sleeping = Some(saved);
        Ok(())
    }

    fn save(&self, kept: impl Iterator<Item = Range<Address>>) -> Result<Vec<Saved>> {
        let allocator = &self.memory.allocator;
        self.context.streams.quiesce()?;
        allocator.wait_for_visits()?;
        // Those that callbacks have left may make orphans.
        deferred::run();
        let mut ranges = Ranges::default();
        kept.chain(allocator.orphans()).for_each(|range| ranges.insert(range));
        let save = |range: Range<Address>| {
            let mut bytes = process::zeroed_bytes(range.len())?;
            let block = Block::borrowed(&self.memory, range);
            transfer::download_blocking(&mut bytes, block.region(block.bytes))?;
            Ok((block.address, bytes))
        };
        ranges
            .within(&(0..Address::MAX))
            .flat_map(|range| allocator.backed(range))
            .map(save)
            .collect()
    }

    fn wake(&self) -> Result<()> {
        let (context, allocator) = (&self.context, &self.memory.allocator);
        let mut sleeping = self.sleeping.lock();
        context.health.check()?;
        let Some(saved) = &*sleeping else { return Ok(()) };
        // What has been dropped since the device fell asleep needs no memory.
        allocator.trim()?;
        let pause = allocator.pause_releases();
        allocator.restore_all()?;
        let restored = saved.iter().try_for_each(|(address, bytes)| {
            allocator.backed(*address..address + bytes.len()).into_iter().try_for_each(|range| {
                let bytes = &bytes[range.start - address..range.end - address];
                transfer::upload_blocking(
                    Block::borrowed(&self.memory, range).region(bytes.len()),
                    bytes,
                )
            })
        });
        restored.inspect_err(|_| {
            _ = context.streams.drain();
            allocator.release_all();
        })?;
        drop(pause);
        context.set_asleep(false);
        log::info!(
            "device {} is awake, with {}",
            context.id(),
            ByteSize(allocator.usage().reserved)
        );
        // Giving gigabytes back to the system takes as long as uploading them. Without a thread, it is done here.
        let saved = sleeping.take();
        _ = process::spawn("free", move || drop(saved));
        Ok(())
    }
}
