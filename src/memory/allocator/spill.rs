//! The host's pages, for allocations that the device has no room for.
//!
//! Such blocks lie in a heap of their own, which only a failed search looks at. No stream caches them, so
//! the next allocation of their size gets the device's memory if there is any by then.

use std::ops::Range;
use std::sync::Arc;

use bytesize::ByteSize;

use super::Allocator;
use super::chunk::{Chunk, Purpose};
use super::heap::LastUse;
use super::sizes::{Sizes, Tier};
use super::state::{Entry, Freed, State, Taken};
use crate::backend::Address;
use crate::error::{Error, Result};
use crate::memory::buffer::Block;
use crate::trace::Tag;

impl Allocator {
    /// A spill limit that cannot be heeded is an error now, and not when memory runs out.
    pub(super) fn check_spill_support(&self) -> Result<()> {
        if self.sizes.spill_limit == 0 {
            return Ok(());
        }
        if !self.has_pages() {
            let reason = "it needs the allocator `pages`, and a device with virtual memory";
            return Err(Error::setting("spill_limit", reason));
        }
        let page = Chunk::create(&self.context, &self.meters, self.sizes.page, Purpose::Offloaded);
        page.map(drop)
    }

    /// Like [`or_out_of_memory`](Self::or_out_of_memory), with the host as a last resort.
    #[cold]
    pub(in crate::memory) fn or_spill<R>(
        &self,
        bytes: usize,
        mut attempt: impl FnMut(Tier) -> Result<R>,
    ) -> Result<R> {
        if self.sizes.spill_limit == 0 || bytes > self.sizes.span_with_spill() {
            return self.or_out_of_memory(bytes, || attempt(Tier::Device));
        }
        if bytes as u64 <= self.sizes.limit {
            match self.with_retries(|| attempt(Tier::Device), true) {
                Err(error) if error.is_exhausted() => {}
                result => return result,
            }
        }
        let spilled = &self.meters.spilled;
        let before = spilled.peak();
        let result = self.with_recovery(|| attempt(Tier::Host));
        if spilled.peak().checked_ilog2() > before.checked_ilog2() {
            let size = ByteSize(spilled.peak());
            log::warn!("device {} is full: {size} have spilled to the host", self.context.id());
        }
        result.map_err(|error| self.explain(error, bytes as u64))
    }

    /// Like [`free`](Self::free), for a block that has spilled.
    pub(super) fn free_spilled(&self, block: &Block, home: u64) {
        let uses = block.history().pending(true);
        let mut state = self.state.lock();
        state.blocks.remove(&block.address);
        state.frees += 1;
        state.held_on_host -= block.bytes as u64;
        state.put(Freed { range: block.range(), heap: Some(Sizes::SPILLED), home }, uses);
        drop(state);
        self.note_free();
    }
}

impl State {
    /// The bytes in use that have spilled.
    pub(super) fn needed_on_host(&self) -> u64 {
        self.held_on_host + self.runs.meters.dedicated_on_host.now()
    }

    pub(super) fn check_spill_limit(&self, bytes: usize) -> Result<()> {
        self.context.check_awake()?;
        if self.needed_on_host() + bytes as u64 > self.sizes.spill_limit {
            return Err(self.runs.meters.spilled.shortage());
        }
        Ok(())
    }

    /// Like [`take`](Self::take), on the host.
    pub(super) fn take_spilled(&mut self, stream: u64, tag: &Arc<Tag>) -> Option<Taken> {
        let heap = &mut self.heaps[Sizes::SPILLED];
        let range = heap.find(stream, tag.bytes())?;
        let last = heap.free.take(range.clone());
        Some(self.hand_out_spilled(range, last, tag))
    }

    pub(super) fn hand_out_spilled(
        &mut self,
        range: Range<Address>,
        last: Option<LastUse>,
        tag: &Arc<Tag>,
    ) -> Taken {
        self.held_on_host += range.len() as u64;
        let entry = Entry { tag: tag.clone(), heap: Some(Sizes::SPILLED), is_scratch: false };
        self.blocks.insert(range.start, entry);
        (range.start, last.filter(|last| last.reaches(&range)).map(|last| last.point))
    }
}
