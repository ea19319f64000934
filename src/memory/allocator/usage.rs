//! What a device's memory is used for, as statistics, traces and errors tell it.

use super::{Allocator, Purpose};
use crate::error::{Error, ErrorKind, Result};

/// Bytes, as [`Stats`](crate::Stats) describes them.
pub(crate) struct Usage {
    pub(crate) in_use: u64,
    pub(crate) cached: u64,
    pub(crate) reserved: u64,
    pub(crate) spilled: u64,
}

impl Allocator {
    pub(crate) fn limit(&self) -> u64 {
        self.sizes.limit
    }

    /// Takes note of the dropped buffers whose work is done by now.
    pub(crate) fn collect(&self) -> Result<()> {
        self.state.lock().collect()
    }

    pub(crate) fn usage(&self) -> Usage {
        let in_caches: u64 = self.caches().iter().map(|cache| cache.cached()).sum();
        let state = self.state.lock();
        let reserved = self.meters.reserved.now();
        let on_device = state.needed().saturating_sub(in_caches);
        let room = reserved.min(self.sizes.limit).saturating_sub(on_device);
        Usage {
            in_use: on_device + state.needed_on_host(),
            cached: room.min(in_caches + state.kept.get() + state.spare.bytes()),
            reserved,
            spilled: self.meters.spilled.now(),
        }
    }

    /// The host's pages that offloadable buffers have.
    pub(crate) fn offloaded(&self) -> u64 {
        self.meters.offloaded.now()
    }

    /// The pages of the buffers that were received.
    pub(crate) fn received(&self) -> u64 {
        self.meters.received.now()
    }

    /// The most that each has been.
    pub(crate) fn peaks(&self) -> Usage {
        let in_use = self.peak_in_use.get();
        let reserved = self.meters.reserved.peak();
        let spilled = self.meters.spilled.peak();
        Usage { in_use, cached: self.peak_cached.get().min(reserved), reserved, spilled }
    }

    pub(crate) fn reset_peaks(&self) {
        self.peak_in_use.reset();
        self.peak_cached.reset();
        self.meters.reserved.reset_peak();
        self.meters.spilled.reset_peak();
    }

    /// Shows the usage in the trace, if one is running. Hold no lock of the allocator or of a cache.
    #[inline]
    pub(crate) fn trace(&self) {
        if self.context.tracer.is_recording() {
            self.context.tracer.memory(|| {
                let Usage { in_use, cached, reserved, spilled } = self.usage();
                [in_use, cached, reserved, spilled, self.offloaded()]
            });
        }
    }

    /// The largest buffers that count as in use, each with its label and place of allocation.
    pub(crate) fn largest(&self) -> Vec<String> {
        let state = self.state.lock();
        let counted = state.blocks.iter().filter(|&(&start, _)| {
            !matches!(state.runs.purpose_at(start), Some(Purpose::Offloaded | Purpose::Received))
        });
        let mut tags: Vec<_> = counted.map(|(_, entry)| entry.tag.clone()).collect();
        drop(state);
        tags.retain(|tag| tag.place().is_some());
        tags.sort_by_key(|tag| std::cmp::Reverse(tag.bytes()));
        tags.iter().take(3).map(ToString::to_string).collect()
    }

    #[cold]
    pub(super) fn out_of_memory(&self, requested: u64) -> Error {
        let free = match self.context.driver.free_memory() {
            Ok(free) => free,
            Err(error) => return error,
        };
        let Usage { in_use, cached, reserved, spilled } = self.usage();
        let on_device = in_use.saturating_sub(self.state.lock().needed_on_host());
        let largest = self.largest();
        let device = self.context.id();
        let limit = self.sizes.limit;
        let fragmented = reserved.saturating_sub(on_device);
        let room = free.min(self.meters.reserved.most - reserved);
        let is_fragmentation = requested <= limit.saturating_sub(on_device)
            && (room..=room + fragmented).contains(&requested);
        let kind = ErrorKind::OutOfMemory {
            device,
            requested,
            in_use,
            cached,
            free,
            limit,
            largest,
            fragmented,
            is_fragmentation,
            spilled,
            spill_limit: self.sizes.spill_limit,
            offloaded: self.offloaded(),
        };
        kind.into()
    }
}
