//! The pages that an offload leaves for the next prefetch.
//!
//! On an H200, releasing pages and creating new ones held up the copies of a network's layers by an eighth of
//! their time. So one chunk is kept while other buffers are prefetched, which shows that
//! more will follow. It counts as cached, and is the first idle memory to go back.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::chunk::{ChargedPages, Chunk};
use super::peak::{Part, Peak};

/// Room for the pages of one chunk. The prefetched buffers own it, so the pages go back with the last of those.
pub(in crate::memory) struct Spare(Mutex<Slot>);

struct Slot {
    pages: Option<ChargedPages>,
    /// The bytes of those.
    cached: Part,
}

impl Slot {
    fn take(&mut self) -> Option<ChargedPages> {
        self.cached.subtract(self.cached.get());
        self.pages.take()
    }
}

impl Spare {
    /// Keeps the pages of `chunk`, in place of any others. No work uses them.
    pub(super) fn keep(&self, chunk: Arc<Chunk>) {
        let Some(chunk) = Arc::into_inner(chunk) else { return };
        let mut slot = self.0.lock();
        slot.take();
        slot.cached.add(chunk.bytes as u64);
        slot.pages = chunk.into_pages();
    }
}

/// The allocator's way to the [`Spare`], if there is one.
#[derive(Default)]
pub(super) struct WeakSpare(Weak<Spare>);

impl WeakSpare {
    pub(super) fn get_or_create(&mut self, peak_cached: &Arc<Peak>) -> Arc<Spare> {
        self.0.upgrade().unwrap_or_else(|| {
            let slot = Slot { pages: None, cached: peak_cached.part() };
            let spare = Arc::new(Spare(Mutex::new(slot)));
            self.0 = Arc::downgrade(&spare);
            spare
        })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.0.upgrade().map_or(0, |spare| spare.0.lock().cached.get())
    }

    pub(super) fn take(&mut self) -> Option<ChargedPages> {
        self.0.upgrade()?.0.lock().take()
    }

    /// Gives the pages back to the driver, and tells how many bytes those were.
    pub(super) fn release(&mut self) -> u64 {
        let bytes = self.bytes();
        drop(self.take());
        bytes
    }
}
