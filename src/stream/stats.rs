//! What a device holds.

use super::Device;
use crate::backend::Library;
use crate::error::Result;
use crate::handles::HandleCounts;
use crate::process::entry::api;

/// What a device holds at one moment. Sizes are in bytes, with each buffer rounded up to its size
/// class: by at most 512 bytes or 1/128.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The memory of live buffers, graphs and leased workspaces.
    pub in_use: u64,
    /// The memory that streams keep for reuse.
    pub cached: u64,
    /// The size of the driver's pool, which holds both.
    pub reserved: u64,
    /// The most that `reserved` has been.
    pub peak_reserved: u64,
    /// The device's free memory, outside the pool.
    pub free: u64,
    /// The most that `in_use` and `cached` may come to.
    pub limit: u64,
    /// The pooled pinned memory.
    pub pinned: u64,
    /// The streams that are open, with the default one.
    pub streams: usize,
    /// The events that ordering holds.
    pub events: usize,
    /// The waits between streams inserted so far.
    pub waits: u64,
    handles: [HandleCounts; Library::ALL.len()],
}

impl Stats {
    /// The pool of `library`'s handles.
    pub fn handles(&self, library: Library) -> HandleCounts {
        self.handles[library as usize]
    }
}

impl Device {
    /// What the device holds now.
    #[track_caller]
    pub fn stats(&self) -> Result<Stats> {
        api("stats", || {
            let core = self.core();
            core.open.health.check()?;
            let (info, (in_use, cached)) = (core.open.driver.memory_info()?, core.memory.usage());
            let timelines = &core.memory.timelines;
            Ok(Stats {
                in_use,
                cached,
                reserved: info.reserved,
                peak_reserved: info.peak_reserved,
                free: info.free,
                limit: core.memory.limit,
                pinned: core.memory.pinned(),
                streams: timelines.stream_count(),
                events: timelines.event_count(),
                waits: timelines.wait_count(),
                handles: Library::ALL.map(|library| core.handles.counts(library)),
            })
        })
    }
}
