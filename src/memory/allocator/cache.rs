//! A stream's cache of blocks, by size class.
//!
//! A cached block splits the free space of the driver's pool, which then has to grow. So a miss first
//! gives all but a few idle blocks back. A loop whose idle blocks fit in what is kept stops missing; a
//! larger one may go on missing.

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::peak::Part;
use crate::backend::Pattern;
use crate::context::{Point, Timeline};
use crate::error::Result;
use crate::memory::Memory;
use crate::memory::buffer::{Block, Origin, OwnedBlock};
use crate::order::{Access, History, Operation, Resource, Target};
use crate::trace::Tag;

/// What a miss leaves in the cache: room for cuBLAS's workspace and for many small blocks.
const KEPT_BYTES: u64 = 48 << 20;
/// Up to this size a miss is unlikely to grow the pool, and leaves twice as much.
const SMALL_BYTES: usize = 1 << 20;
/// A cache holds at most this share of the device's memory.
const CACHED_SHARE: u64 = 8;
/// A producer may run this many blocks of one size ahead of the streams that read them.
const MAX_AWAY: usize = 4;

/// Rounds up by at most 512 bytes or 1/128, and never by more than 2 MiB.
#[inline]
pub(super) fn size_class(bytes: usize) -> usize {
    let step = (bytes.max(1).ilog2().saturating_sub(7)).clamp(9, 21);
    bytes.max(1).next_multiple_of(1 << step)
}

#[repr(align(128))]
pub(crate) struct Cache {
    memory: Arc<Memory>,
    pub(crate) timeline: Arc<Timeline>,
    state: Mutex<State>,
}

struct State {
    classes: FxHashMap<usize, Class>,
    /// The bytes of this cache's blocks that have an owner, and of those that lie here.
    in_use: Part,
    cached: Part,
    /// Counts the blocks that have come back.
    clock: u64,
    /// The most that may be cached: nothing, once the cache is closed.
    most: u64,
}

#[derive(Default)]
struct Class {
    home: Vec<Arc<Block>>,
    /// Blocks that another stream may still use, oldest first. Reusing one would wait for it.
    away: VecDeque<Arc<Block>>,
    last_used: u64,
}

impl Cache {
    pub(crate) fn new(memory: Arc<Memory>, timeline: Arc<Timeline>) -> Arc<Self> {
        let state = Mutex::new(State {
            classes: FxHashMap::default(),
            in_use: memory.allocator.peak_in_use.part(),
            cached: memory.allocator.peak_cached.part(),
            clock: 0,
            most: memory.context.properties.total_memory / CACHED_SHARE,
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
        context.health.check()?;
        let bytes = size_class(bytes);
        let mut state = self.state.lock();
        let (block, is_reused) = match state.take(bytes, |class| class.home.pop()) {
            Some(block) => (block, true),
            None => MutexGuard::unlocked(&mut state, || self.find_elsewhere(bytes, place))?,
        };
        state.in_use.add(bytes as u64);
        drop(state);
        self.memory.allocator.trace();
        block.resource.tag.iter().for_each(|tag| tag.reuse(place));
        let block = OwnedBlock::new(block);
        if let Some(poison) = context.poison().filter(|_| is_reused) {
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

    /// A block from other streams or from the driver, and whether it is one that was used before.
    #[cold]
    fn find_elsewhere(
        self: &Arc<Self>,
        bytes: usize,
        place: &'static Location<'static>,
    ) -> Result<(Arc<Block>, bool)> {
        match self.take_away(bytes)? {
            Some(block) => Ok((block, true)),
            None => Ok((self.miss(bytes, place)?, false)),
        }
    }

    /// The oldest block that other streams have used, if they are done or the producer is far ahead.
    fn take_away(&self, bytes: usize) -> Result<Option<Arc<Block>>> {
        let mut count = 0;
        let oldest = self.state.lock().take(bytes, |class| {
            count = class.away.len();
            class.away.pop_front()
        });
        let Some(block) = oldest else { return Ok(None) };
        let mut is_done = true;
        for point in block.history().pending_elsewhere(&self.timeline) {
            is_done = is_done && point.is_done()?;
        }
        if !is_done && count < MAX_AWAY {
            self.put(self.state.lock(), block, |class, block| class.away.push_front(block));
            return Ok(None);
        }
        Target::internal(&self.timeline)
            .wait_for_conflicts(Operation::named(&"reuse"), &[Access::exclusive(&block)])?;
        block.history().pending_elsewhere(&self.timeline);
        Ok(Some(block))
    }

    fn miss(
        self: &Arc<Self>,
        bytes: usize,
        place: &'static Location<'static>,
    ) -> Result<Arc<Block>> {
        let evicted = self.state.lock().make_room(bytes);
        evicted.into_iter().for_each(|block| self.evict(block));
        let tag = Arc::new(Tag::new(bytes, place));
        let (address, allocated) = self.memory.allocator.alloc(&self.timeline, &tag)?;
        let resource =
            Resource::new(self.memory.context.clone(), Some(tag), History::allocated(allocated));
        let (memory, origin) = (self.memory.clone(), Some(self.clone() as _));
        Ok(Arc::new(Block { resource, memory, address, bytes, is_pinned: false, origin }))
    }

    #[inline]
    fn put(
        &self,
        mut guard: MutexGuard<'_, State>,
        block: Arc<Block>,
        store: impl FnOnce(&mut Class, Arc<Block>),
    ) {
        let state = &mut *guard;
        if state.cached.get() + block.bytes as u64 > state.most {
            drop(guard);
            return drop(block);
        }
        state.cached.add(block.bytes as u64);
        state.clock += 1;
        let class = state.classes.entry(block.bytes).or_default();
        class.last_used = state.clock;
        store(class, block);
    }

    /// Frees a cached block in this stream's order, so that its next allocation can have the memory.
    fn evict(&self, block: Arc<Block>) {
        let allocator = &self.memory.allocator;
        if let Some(mut block) = Arc::into_inner(block)
            && !(block.history().has_new_stream() && self.is_away(&block))
            // SAFETY: the block has no owner, and no other stream has work on it.
            && unsafe { allocator.frees.free_on(&self.timeline, block.address) }.is_ok()
        {
            block.origin = None;
            allocator.forget(&block);
        }
    }

    /// Whether another stream still has work on `block`.
    #[cold]
    fn is_away(&self, block: &Block) -> bool {
        let away = block.history().pending_elsewhere(&self.timeline);
        away.iter().for_each(Point::request_event);
        !away.is_empty()
    }

    pub(super) fn cached(&self) -> u64 {
        self.state.lock().cached.get()
    }

    /// Gives every cached block to the driver.
    pub(super) fn empty(&self) {
        let mut state = self.state.lock();
        let (classes, bytes) = (std::mem::take(&mut state.classes), state.cached.get());
        state.cached.subtract(bytes);
        drop(state);
        drop(classes);
        self.memory.allocator.frees.watch_queued(&self.timeline);
    }

    /// From now on, blocks that come back go straight to the driver.
    pub(crate) fn close(&self) {
        self.state.lock().most = 0;
        self.empty();
        self.memory.allocator.caches.lock().remove(&self.timeline.id);
    }
}

impl Origin for Cache {
    fn recycle(&self, block: Arc<Block>) {
        if block.resource.holds() > 0 {
            return;
        }
        block.resource.tag.iter().for_each(|tag| tag.retire());
        let is_away = block.history().has_new_stream() && self.is_away(&block);
        let mut state = self.state.lock();
        state.in_use.subtract(block.bytes as u64);
        self.put(state, block, |class, block| match is_away {
            true => class.away.push_back(block),
            false => class.home.push(block),
        });
        self.memory.allocator.trace();
    }

    /// A block that a graph or chunks held last has not been recycled first.
    fn free(&self, block: &Block) {
        if block.resource.tag.as_ref().is_some_and(|tag| tag.place().is_some()) {
            self.state.lock().in_use.subtract(block.bytes as u64);
        }
        self.memory.allocator.free(block, &self.timeline);
    }
}

impl State {
    #[inline]
    fn take(
        &mut self,
        bytes: usize,
        pick: impl FnOnce(&mut Class) -> Option<Arc<Block>>,
    ) -> Option<Arc<Block>> {
        let block = pick(self.classes.get_mut(&bytes)?)?;
        self.cached.subtract(bytes as u64);
        Some(block)
    }

    /// Takes out the blocks that are to go before the driver is asked for `bytes`.
    fn make_room(&mut self, bytes: usize) -> SmallVec<[Arc<Block>; 8]> {
        let kept = if bytes <= SMALL_BYTES { 2 * KEPT_BYTES } else { KEPT_BYTES };
        let mut evicted = SmallVec::new();
        while self.cached.get() > kept {
            // Large blocks free the most for a call of the driver; old ones are least likely missed.
            let mut worst = (0, 0);
            self.classes.retain(|&size, class| {
                let is_used = !class.home.is_empty() || !class.away.is_empty();
                if is_used && size != bytes {
                    worst = worst.max((
                        (size as u64).saturating_mul(self.clock - class.last_used + 1),
                        size,
                    ));
                }
                is_used
            });
            let Some(class) = self.classes.get_mut(&worst.1) else { break };
            while self.cached.get() > kept
                && let Some(block) = class.home.pop().or_else(|| class.away.pop_front())
            {
                self.cached.subtract(block.bytes as u64);
                evicted.push(block);
            }
        }
        evicted
    }
}

#[cfg(test)]
mod tests {
    use super::size_class;

    #[test]
    fn size_classes_waste_little_and_are_stable() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let bytes = random.usize(..=isize::MAX as usize) >> random.u32(..usize::BITS);
            let class = size_class(bytes);
            assert!(
                class >= bytes && class - bytes <= (bytes / 128).max(512),
                "{bytes} -> {class}"
            );
            assert_eq!(size_class(class), class);
        }
    }
}
