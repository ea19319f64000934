//! Keeps a stream's queue in the driver from filling up.
//!
//! That queue holds 1,021 kernels, copies and fills; events do not count. A call that finds it full spins
//! in the driver with a lock held, and until it returns no thread can create or destroy an event or a
//! stream, or pin memory. So a producer that is far ahead waits here instead.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use super::event::GpuEvent;
use crate::backend::RawEvent;
use crate::error::Result;

/// An event follows each `STEP` entries. With this many events pending, the queue holds at most 896
/// entries, which leaves room for library calls that launch more than one kernel.
const STEP: u32 = 128;
const MOST_EVENTS: usize = 6;

#[derive(Default)]
pub(super) struct Backlog {
    /// The entries since the last event. One thread queues at a time, so no update needs to be atomic.
    entries: AtomicU32,
    /// Oldest first.
    events: Mutex<VecDeque<GpuEvent>>,
}

impl Backlog {
    /// Counts an entry, and tells whether a [`step`](Self::step) is due before it.
    #[inline(always)]
    pub(super) fn add(&self) -> bool {
        let entries = self.entries.load(Relaxed) + 1;
        self.entries.store(entries % STEP, Relaxed);
        entries == STEP
    }

    /// Notes that the stream has been idle.
    #[inline]
    pub(super) fn clear(&self) {
        self.entries.store(0, Relaxed);
    }

    /// Waits until there is room for the next entries. `record` records an event that is done, or a new one.
    pub(super) fn step(
        &self,
        record: impl FnOnce(Option<GpuEvent>) -> Result<GpuEvent>,
    ) -> Result<()> {
        let mut events = self.events.lock();
        let is_done = match events.front() {
            Some(oldest) if events.len() == MOST_EVENTS => oldest.synchronize().map(|()| true)?,
            Some(oldest) => oldest.is_done()?,
            None => false,
        };
        let event = record(is_done.then(|| events.pop_front()).flatten())?;
        events.push_back(event);
        Ok(())
    }
}
