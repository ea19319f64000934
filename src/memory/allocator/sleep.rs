//! The allocator's part in sleep: it gives all memory back, and later backs the same addresses again.

use std::ops::Range;

use rangemap::RangeSet;

use super::Allocator;
use super::state::Entry;
use crate::backend::{Address, PageKind};
use crate::error::Result;
use crate::memory::Block;
use crate::trace::Tag;

impl Allocator {
    /// Notes whether `block` is scratch memory, whose contents a sleep need not save.
    pub(in crate::memory) fn set_scratch(&self, block: &Block, is_scratch: bool) {
        if let Some(entry) = self.state.lock().blocks.get_mut(&block.address) {
            entry.is_scratch = is_scratch;
        }
    }

    /// The addresses of the blocks that have contents, and that `is_chosen` accepts.
    pub(crate) fn live_ranges(&self, is_chosen: impl Fn(&Tag) -> bool) -> RangeSet<Address> {
        let mut ranges = RangeSet::new();
        for (&start, Entry { tag, is_scratch, .. }) in &self.state.lock().blocks {
            let is_cached = tag.place().is_none();
            if !is_cached && !is_scratch && tag.bytes() > 0 && is_chosen(tag) {
                ranges.insert(start..start + tag.bytes());
            }
        }
        ranges
    }

    /// The parts of `range` that have this allocator's pages, of one of these kinds.
    pub(crate) fn backed(&self, range: Range<Address>, kinds: &[PageKind]) -> RangeSet<Address> {
        let state = self.state.lock();
        let runs = state.runs.starting_in(0..range.end).rev();
        let runs = runs.take_while(|(addresses, _)| addresses.end > range.start);
        let runs = runs.filter(|(_, run)| kinds.contains(&run.kind())).map(|(run, _)| run);
        runs.map(|run| run.start.max(range.start)..run.end.min(range.end)).collect()
    }

    /// Keeps the pages of blocks that are dropped, until the result is.
    pub(crate) fn pause_releases(&self) -> impl Drop {
        struct Pause<'a>(&'a Allocator);
        impl Drop for Pause<'_> {
            fn drop(&mut self) {
                self.0.state.lock().resume_releases();
            }
        }
        self.state.lock().paused = Some(Vec::new());
        Pause(self)
    }

    /// No work may be using the memory.
    pub(crate) fn release_all(&self) {
        let mut state = self.state.lock();
        state.spare.release();
        state.runs.release_all();
        drop(state);
        self.trace();
    }

    pub(crate) fn restore_all(&self) -> Result<()> {
        let restored = self.state.lock().runs.restore_all();
        self.trace();
        restored.map_err(|error| self.explain(error, self.usage().in_use))
    }
}
