//! Addresses outside the heaps, whose holder says which pages are backed: a growable buffer's, and
//! those of a capture in a pool.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::backing::Purpose;
use super::state::Entry;
use super::{Allocator, Chunk};
use crate::backend::Address;
use crate::error::Result;
use crate::memory::Memory;
use crate::memory::buffer::{Block, Origin};
use crate::memory::free_ranges::NOBODY;
use crate::order::History;
use crate::trace::Tag;

/// The origin of a block that owns its addresses, with all that is mapped there.
struct Space;

impl Origin for Space {
    fn free(&self, block: &Block) {
        block.memory.allocator.free(block, NOBODY);
    }
}

impl Allocator {
    /// Addresses for at least `bytes`. Give them to [`Block::of_space`], or to `unreserve`.
    pub(in crate::memory) fn reserve(&self, bytes: usize) -> Result<Range<Address>> {
        self.context.check_awake()?;
        self.state.lock().backing.reserve(bytes.max(1).next_multiple_of(self.sizes.page))
    }

    /// Takes back addresses that no work has used.
    pub(in crate::memory) fn unreserve(&self, range: Range<Address>) {
        let mut state = self.state.lock();
        state.backing.unreserve(range);
        state.count_dedicated();
    }

    /// Gives `pages` memory of their own, in place of any that they have. No work has used them.
    pub(in crate::memory) fn back(&self, pages: Range<Address>) -> Result<()> {
        let backed = self.or_out_of_memory(pages.len(), || {
            let mut state = self.state.lock();
            state.collect()?;
            state.backing.unmap(pages.clone());
            state.count_dedicated();
            state.back(std::slice::from_ref(&pages), Purpose::Dedicated)
        });
        self.trace();
        backed
    }

    /// Backs the page at `address` with `shared`, which is created if it has gone or never was.
    pub(in crate::memory) fn share(
        &self,
        address: Address,
        shared: &mut Weak<Chunk>,
    ) -> Result<()> {
        let (page, mut state) = (address..address + self.sizes.page, self.state.lock());
        self.context.check_awake()?;
        if let Some(chunk) = shared.upgrade() {
            return state.backing.map(page, chunk);
        }
        state.back(std::slice::from_ref(&page), Purpose::Dedicated)?;
        *shared = state
            .backing
            .runs(page)
            .find_map(|(_, run)| run.chunk.as_ref().map(Arc::downgrade))
            .expect("it was just backed");
        Ok(())
    }
}

impl Block {
    /// A block that gives back the addresses of `range`, and their pages, once its work is done.
    pub(in crate::memory) fn of_space(
        memory: &Arc<Memory>,
        range: Range<Address>,
        tag: Arc<Tag>,
    ) -> Self {
        let entry = Entry { tag: tag.clone(), heap: None };
        memory.allocator.state.lock().blocks.insert(range.start, entry);
        Self::new(memory, range, Some(tag), History::default(), Arc::new(Space))
    }
}
