//! Addresses outside the heaps, whose holder says which pages are backed: a capture's, and those of
//! growable, shared and offloadable buffers. Only an allocator that [has pages](Allocator::has_pages) gives them.

use std::fs::File;
use std::ops::{Range, RangeInclusive};
use std::panic::Location;
use std::slice;
use std::sync::Arc;

use super::state::Entry;
use super::{Allocator, Chunk, Purpose, Spare, Tier};
use crate::backend::Address;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::memory::buffer::{Block, Origin};
use crate::memory::free_ranges::NOBODY;
use crate::order::History;
use crate::trace::Tag;

/// The origin of a block that owns its addresses, with all that is mapped there.
struct Reserved;

impl Origin for Reserved {
    fn free(&self, block: &Block) {
        block.memory.allocator.free(block, NOBODY);
    }
}

/// These calls do not [recover](Allocator::with_recovery) from a lack of memory.
impl Allocator {
    /// Refuses `what`, unless there are pages and the device takes work.
    pub(in crate::memory) fn require_pages(&self, what: &str) -> Result<()> {
        self.context.check_awake()?;
        if !self.has_pages() {
            return Err(Error::unsupported(format!("{what} over fixed segments")));
        }
        Ok(())
    }

    /// Addresses for a number of bytes within `sizes`, which are whole pages. Give them to [`Block::reserved`].
    pub(in crate::memory) fn reserve(
        &self,
        sizes: RangeInclusive<usize>,
    ) -> Result<Range<Address>> {
        self.context.check_awake()?;
        let mut state = self.state.lock();
        state.collect()?;
        state.runs.addresses.take(sizes)
    }

    /// Gives new memory to pages that have none, and tells the chunk that it starts with.
    pub(in crate::memory) fn back(&self, pages: Range<Address>, tier: Tier) -> Result<Arc<Chunk>> {
        let mut state = self.state.lock();
        state.collect()?;
        state.back(slice::from_ref(&pages), Purpose::Dedicated(tier))?;
        let first = state.runs.starting_in(pages).find_map(|(_, run)| run.chunk.clone());
        Ok(first.expect("it was just backed"))
    }

    /// One chunk of `bytes`, which are whole pages, without an address.
    pub(in crate::memory) fn create(&self, bytes: usize, purpose: Purpose) -> Result<Arc<Chunk>> {
        if purpose == Purpose::Offloaded {
            // This is slow, and needs nothing that the lock protects.
            return Chunk::create(&self.context, &self.meters, bytes, purpose);
        }
        let mut state = self.state.lock();
        state.collect()?;
        state.create_whole(bytes, purpose)
    }

    /// Likewise, of pages that were [frozen](Chunk::freeze).
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub(in crate::memory) fn import(&self, descriptor: &File, bytes: usize) -> Result<Arc<Chunk>> {
        Chunk::import(&self.context, &self.meters, bytes, descriptor)
    }

    pub(in crate::memory) fn spare(&self) -> Arc<Spare> {
        self.state.lock().spare.get_or_create(&self.peak_cached)
    }

    /// See [`Runs::replace`](super::runs::Runs::replace). No work may be using the addresses, and no sleep.
    /// The old pages go to `spare`, if there is one.
    pub(in crate::memory) fn replace(
        &self,
        start: Address,
        chunk: Arc<Chunk>,
        spare: Option<&Spare>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let replaced = state.runs.replace(start, chunk).map(|old| {
            if let Some(spare) = spare {
                spare.keep(old);
            }
        });
        state.count_dedicated();
        replaced
    }

    /// Backs pages that have no memory with `chunk`, which may be mapped elsewhere too.
    pub(in crate::memory) fn map(&self, start: Address, chunk: Arc<Chunk>) -> Result<()> {
        let mut state = self.state.lock();
        let mapped = self.context.check_awake().and_then(|()| state.runs.map(start, chunk));
        state.count_dedicated();
        mapped
    }

    /// Takes away the chunks that start in `pages`, which no work has used.
    pub(in crate::memory) fn unmap(&self, pages: Range<Address>) -> Result<()> {
        let mut state = self.state.lock();
        // A sleep may be reading them.
        self.context.check_awake()?;
        state.runs.unmap(pages);
        state.count_dedicated();
        Ok(())
    }
}

impl Block {
    /// A block of `addresses` bytes, which starts with all of `chunk`. Its tag tells the size of that.
    pub(in crate::memory) fn over(
        memory: &Arc<Memory>,
        chunk: Arc<Chunk>,
        addresses: usize,
        place: &'static Location<'static>,
    ) -> Result<Self> {
        let allocator = &memory.allocator;
        let range = allocator.with_recovery(|| allocator.reserve(addresses..=addresses))?;
        let block = Self::reserved(memory, range, Arc::new(Tag::new(chunk.bytes, place)));
        allocator.with_recovery(|| allocator.map(block.address, chunk.clone()))?;
        allocator.trace();
        Ok(block)
    }

    /// A block that gives back the addresses of `range`, and their pages, once its work is done.
    pub(in crate::memory) fn reserved(
        memory: &Arc<Memory>,
        range: Range<Address>,
        tag: Arc<Tag>,
    ) -> Self {
        let entry = Entry { tag: tag.clone(), heap: None, is_scratch: false };
        memory.allocator.state.lock().blocks.insert(range.start, entry);
        Self::new(memory, range, Some(tag), History::default(), Arc::new(Reserved))
    }
}
