//! What a device's memory is used for, as statistics, traces and errors tell it.

use super::Allocator;
use crate::error::{Error, ErrorKind};

impl Allocator {
    /// The bytes in use and the bytes cached.
    pub(crate) fn usage(&self) -> (u64, u64) {
        let cached = self.caches().iter().map(|cache| cache.cached()).sum();
        (self.ledger.lock().held.saturating_sub(cached), cached)
    }

    /// Shows those in the trace, if one is running. Hold no cache's lock.
    #[inline]
    pub(crate) fn trace(&self) {
        if self.context.tracer.is_recording() {
            self.context.tracer.memory(|| self.usage());
        }
    }

    /// The most bytes that were in use, and the most that were cached.
    pub(crate) fn peaks(&self) -> (u64, u64) {
        (self.peak_in_use.get(), self.peak_cached.get())
    }

    /// The largest live buffers, each with its label and place of allocation.
    pub(crate) fn largest(&self) -> Vec<String> {
        let mut tags: Vec<_> = self.ledger.lock().tags.values().cloned().collect();
        tags.retain(|tag| tag.place().is_some());
        tags.sort_by_key(|tag| std::cmp::Reverse(tag.bytes));
        tags.iter().take(3).map(ToString::to_string).collect()
    }

    #[cold]
    pub(super) fn out_of_memory(&self, requested: u64) -> Error {
        let free = match self.context.driver.trim().and_then(|()| self.context.driver.memory_info())
        {
            Ok(info) => info.free,
            Err(error) => return error,
        };
        let ((in_use, cached), largest) = (self.usage(), self.largest());
        let (device, limit) = (self.context.id(), self.limit);
        ErrorKind::OutOfMemory { device, requested, in_use, cached, free, limit, largest }.into()
    }
}
