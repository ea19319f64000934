//! A stream's few recent blocks, by size, which keep the common call off the device's lock.

use std::panic::Location;
use std::sync::Arc;
use std::{array, mem};

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::Tier;
use super::peak::Part;
use super::sizes::Sizes;
use super::state::Taken;
use crate::backend::Pattern;
use crate::context::Timeline;
use crate::error::Result;
use crate::memory::Memory;
use crate::memory::buffer::{Block, Origin, OwnedBlock};
use crate::order::{Access, History, Operation, Target};
use crate::process::entry::Dropping;
use crate::process::{SpinGuard, SpinLock};
use crate::trace::Tag;

/// A cache holds a page's worth of small blocks, and this many of each other heap.
const LARGE_BLOCKS: usize = 8;
const LARGE_LISTS: usize = Sizes::HEAPS - 1;
/// It also keeps this many blocks without their memory. Making and dropping one costs as much as a best fit.
const BLANK_BLOCKS: usize = 1024;

type Large = ArrayVec<Arc<Block>, LARGE_BLOCKS>;

#[repr(align(128))]
pub(crate) struct Cache {
    memory: Arc<Memory>,
    pub(crate) timeline: Arc<Timeline>,
    state: SpinLock<State>,
}

struct State {
    /// Small blocks, by size. Only this stream may still be using a cached block.
    small: FxHashMap<usize, Vec<Arc<Block>>>,
    small_bytes: usize,
    /// Those of each other heap. They stay only until a block has to be found there, whose best fit they
    /// would spoil.
    large: [Large; LARGE_LISTS],
    /// Blocks of no bytes, to which nothing else refers.
    blanks: Vec<Arc<Block>>,
    /// The bytes of this cache's blocks that have an owner, and of those that lie here.
    in_use: Part,
    cached: Part,
    is_open: bool,
}

impl Cache {
    pub(crate) fn new(memory: Arc<Memory>, timeline: Arc<Timeline>) -> Arc<Self> {
        let sizes = memory.allocator.sizes;
        let state = SpinLock::new(State {
            small: FxHashMap::default(),
            small_bytes: 0,
            large: Default::default(),
            blanks: Vec::new(),
            in_use: memory.allocator.peak_in_use.part(),
            cached: memory.allocator.peak_cached.part(),
            is_open: sizes.is_reused,
        });
        let cache = Arc::new(Self { memory, timeline, state });
        cache.memory.allocator.caches.lock().insert(cache.timeline.id, Arc::downgrade(&cache));
        cache
    }

    /// A block of at least `bytes`.
    #[inline]
    pub(crate) fn alloc(
        self: &Arc<Self>,
        bytes: usize,
        place: &'static Location<'static>,
    ) -> Result<OwnedBlock> {
        let context = &self.memory.context;
        context.check_awake()?;
        let sizes = &self.memory.allocator.sizes;
        let bytes = sizes.block(bytes);
        let list = large_list(sizes, bytes);
        let mut state = self.state.lock();
        let block = match state.take(bytes, list) {
            Some(block) => {
                block.resource.tag.iter().for_each(|tag| tag.reuse(place));
                block
            }
            None => {
                let spoiled = list.filter(|&list| !state.large[list].is_empty());
                let evicted = spoiled.map(|list| state.take_large(list));
                let blank = state.blanks.pop();
                SpinGuard::unlocked(&mut state, || self.miss(evicted, blank, bytes, place))?
            }
        };
        state.in_use.add(bytes as u64);
        drop(state);
        self.memory.allocator.trace();
        let block = OwnedBlock::new(block);
        if let Some(poison) = context.poison() {
            self.poison(&block, poison)?;
        }
        Ok(block)
    }

    #[cold]
    fn poison(&self, block: &Arc<Block>, poison: u8) -> Result<()> {
        let accesses = &[Access::exclusive(block)];
        let done =
            Target::internal(&self.timeline).submit(Operation::named(&"poison"), accesses, |raw| {
                // SAFETY: the range is the block, which is declared as written.
                unsafe { raw.fill(block.address, block.bytes, Pattern::One(poison)) }
            });
        done.map(drop)
    }

    #[inline(never)]
    fn miss(
        self: &Arc<Self>,
        evicted: Option<Large>,
        blank: Option<Arc<Block>>,
        bytes: usize,
        place: &'static Location<'static>,
    ) -> Result<Arc<Block>> {
        if let Some(evicted) = evicted {
            evicted.into_iter().for_each(|block| self.evict(block));
        }
        match blank.and_then(|blank| self.refill(blank, bytes, place)) {
            Some(block) => Ok(block),
            None => self.cut(bytes, place).map(Arc::new),
        }
    }

    /// Gives a blank block memory, if a free range on the device has it.
    #[inline]
    fn refill(
        &self,
        mut blank: Arc<Block>,
        bytes: usize,
        place: &'static Location<'static>,
    ) -> Option<Arc<Block>> {
        let block = Arc::get_mut(&mut blank)?;
        let tag = block.resource.tag.as_ref()?;
        tag.resize(bytes);
        tag.reuse(place);
        let (address, last_use) = self.memory.allocator.take(&self.timeline, tag)?;
        block.address = address;
        block.bytes = bytes;
        block.resource.history = History::after(last_use);
        Some(blank)
    }

    /// Gives a recycled block's memory back to its heap, and keeps the rest of it if there is room.
    fn evict(&self, mut evicted: Arc<Block>) {
        let Some(block) = Arc::get_mut(&mut evicted) else { return };
        let _dropping = Dropping::begin();
        let uses = mem::take(&mut block.resource.history).into_pending();
        self.memory.allocator.free_range(block.range(), self.timeline.id, uses);
        block.bytes = 0;
        // A trace may still show the tag, with its size.
        if block.resource.tag.as_ref().is_some_and(|tag| Arc::strong_count(tag) == 1) {
            let mut state = self.state.lock();
            if state.is_open && state.blanks.len() < BLANK_BLOCKS {
                state.blanks.push(evicted);
            }
        }
    }

    #[inline]
    fn cut(self: &Arc<Self>, bytes: usize, place: &'static Location<'static>) -> Result<Block> {
        let tag = Arc::new(Tag::new(bytes, place));
        let ((address, last_use), origin) = match self.memory.allocator.take(&self.timeline, &tag) {
            Some(taken) => (taken, self.clone() as Arc<dyn Origin>),
            None => self.find(&tag)?,
        };
        let history = History::after(last_use);
        Ok(Block::new(&self.memory, address..address + bytes, Some(tag), history, origin))
    }

    #[cold]
    fn find(self: &Arc<Self>, tag: &Arc<Tag>) -> Result<(Taken, Arc<dyn Origin>)> {
        Ok(match self.memory.allocator.find(&self.timeline, tag)? {
            (taken, Tier::Device) => (taken, self.clone()),
            (taken, Tier::Host) => (taken, Arc::new(Spilled(self.clone()))),
        })
    }

    /// A block that passes the cache by, and so may be [split](super::Allocator::split).
    pub(in crate::memory) fn alloc_uncached(
        self: &Arc<Self>,
        bytes: usize,
        place: &'static Location<'static>,
    ) -> Result<Block> {
        self.memory.context.check_awake()?;
        let block = self.cut(bytes, place)?;
        self.state.lock().in_use.add(bytes as u64);
        Ok(block)
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    pub(super) fn cached(&self) -> u64 {
        self.state.lock().cached.get()
    }

    /// Gives every block back to its heap.
    pub(super) fn empty(&self) {
        let mut state = self.state.lock();
        let large: [Large; LARGE_LISTS] = array::from_fn(|list| state.take_large(list));
        let blocks = (state.take_small(), large);
        let blanks = mem::take(&mut state.blanks);
        drop(state);
        drop((blocks, blanks));
    }

    /// From now on, blocks that come back go straight to their heaps.
    pub(crate) fn close(&self) {
        self.state.lock().is_open = false;
        self.empty();
        self.memory.allocator.caches.lock().remove(&self.timeline.id);
    }
}

/// Which of [`State::large`] has blocks of this size, unless they are small.
#[inline]
fn large_list(sizes: &Sizes, bytes: usize) -> Option<usize> {
    sizes.heap(bytes).checked_sub(1)
}

impl State {
    #[inline]
    fn take(&mut self, bytes: usize, list: Option<usize>) -> Option<Arc<Block>> {
        let block = match list.map(|list| &mut self.large[list]) {
            None => self.small.get_mut(&bytes)?.pop().inspect(|_| self.small_bytes -= bytes)?,
            Some(large) => large.swap_remove(large.iter().rposition(|block| block.bytes == bytes)?),
        };
        self.cached.subtract(bytes as u64);
        Some(block)
    }

    fn take_small(&mut self) -> FxHashMap<usize, Vec<Arc<Block>>> {
        self.cached.subtract(mem::take(&mut self.small_bytes) as u64);
        mem::take(&mut self.small)
    }

    fn take_large(&mut self, list: usize) -> Large {
        self.cached.subtract(self.large[list].iter().map(|block| block.bytes as u64).sum());
        self.large[list].take()
    }
}

impl Origin for Cache {
    fn recycle(&self, block: Arc<Block>) {
        if block.resource.holds() > 0 {
            return self.keep_contents(&block);
        }
        block.resource.forget_contents();
        block.resource.tag.iter().for_each(|tag| tag.retire());
        let history = block.history();
        let is_home =
            !history.has_new_stream() || history.pending_elsewhere(&self.timeline).is_empty();
        let bytes = block.bytes;
        let mut state = self.state.lock();
        state.in_use.subtract(bytes as u64);
        let sizes = &self.memory.allocator.sizes;
        let list = large_list(sizes, bytes);
        if !(is_home && state.is_open) || list.is_some_and(|list| state.large[list].is_full()) {
            drop(state);
            return self.evict(block);
        }
        state.cached.add(bytes as u64);
        if let Some(list) = list {
            state.large[list].push(block);
        } else {
            state.small_bytes += bytes;
            state.small.entry(bytes).or_default().push(block);
        }
        // Starting afresh costs no more for each block than choosing would, and drops stale sizes.
        let evicted = (state.small_bytes > sizes.page).then(|| state.take_small());
        drop(state);
        if let Some(evicted) = evicted {
            evicted.into_values().flatten().for_each(|block| self.evict(block));
        }
        self.memory.allocator.trace();
    }

    /// A block that a graph or chunks held last has not been recycled first.
    fn free(&self, block: &Block) {
        if block.bytes == 0 {
            return;
        }
        if block.resource.tag.as_ref().is_some_and(|tag| tag.place().is_some()) {
            self.state.lock().in_use.subtract(block.bytes as u64);
        }
        self.memory.allocator.free(block, self.timeline.id);
    }
}

/// The origin of a block that has [spilled](super::spill). It counts as its cache's, but is never kept there.
struct Spilled(Arc<Cache>);

impl Origin for Spilled {
    fn free(&self, block: &Block) {
        let cache = &self.0;
        cache.state.lock().in_use.subtract(block.bytes as u64);
        cache.memory.allocator.free_spilled(block, cache.timeline.id);
    }
}
