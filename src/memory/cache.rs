//! A stream's cache of blocks, by size class.
//!
//! A stream never holds much more than it has had in use at one time: a miss that would go beyond
//! that first gives idle blocks back to the driver, which can join and remap them.

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::block::{Block, Origin, OwnedBlock};
use super::pool::Memory;
use crate::backend::Pattern;
use crate::diagnostics::Tag;
use crate::error::Result;
use crate::order::{Access, History, Operation, Timeline};

/// What a stream may hold beyond its peak in use, in bytes or as a share of that peak.
const SLACK_BYTES: u64 = 48 << 20;
const SLACK_SHARE: u64 = 128;
/// A cache holds at most this share of the device's memory.
const CACHED_SHARE: u64 = 8;
/// A producer may run this many blocks of one size ahead of the streams that read them.
const MAX_AWAY: usize = 4;

/// Rounds up by at most 512 bytes or 1/128.
#[inline]
fn size_class(bytes: usize) -> usize {
    let step = (bytes.max(1).ilog2().saturating_sub(7)).max(9);
    bytes.max(1).next_multiple_of(1 << step)
}

#[repr(align(128))]
pub(crate) struct Cache {
    pub(crate) memory: Arc<Memory>,
    pub(crate) timeline: Arc<Timeline>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    classes: FxHashMap<usize, Class>,
    /// The bytes of this stream's blocks, and the part of them that lies here.
    held: u64,
    cached: u64,
    peak_in_use: u64,
    /// Counts the blocks that have come back.
    clock: u64,
    is_closed: bool,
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
        let cache = Arc::new(Self { memory, timeline, state: Mutex::default() });
        cache.memory.register(&cache);
        cache
    }

    /// A block of at least `bytes`. On a capturing `timeline`, it is a temporary of that graph.
    #[inline]
    pub(crate) fn alloc_for(
        self: &Arc<Self>,
        timeline: &Timeline,
        bytes: usize,
        place: &'static Location<'static>,
    ) -> Result<OwnedBlock> {
        let Some(capture) = timeline.capture() else { return self.alloc(bytes, place) };
        if let Some(block) = capture.reuse::<Block>(size_class(bytes))? {
            return Ok(OwnedBlock::new(block));
        }
        let block = self.alloc(bytes, place)?;
        capture.adopt(&block, block.bytes)?;
        Ok(block)
    }

    #[inline]
    pub(crate) fn alloc(
        self: &Arc<Self>,
        bytes: usize,
        place: &'static Location<'static>,
    ) -> Result<OwnedBlock> {
        let device = &self.memory.device;
        device.health.check()?;
        let bytes = size_class(bytes);
        let found = self.state.lock().take(bytes, |class| class.home.pop());
        let block = match found {
            Some(block) => block,
            None => match self.take_away(bytes)? {
                Some(block) => block,
                None => return self.miss(bytes, place),
            },
        };
        block.history.tag.iter().for_each(|tag| tag.reuse(place));
        let block = OwnedBlock::new(block);
        if let Some(poison) = device.poison() {
            self.poison(&block, poison)?;
        }
        Ok(block)
    }

    #[cold]
    fn poison(&self, block: &Arc<Block>, poison: u8) -> Result<()> {
        let accesses = &mut [Access::new(block, true)];
        let done = self.timeline.submit(Operation::named(&"poison"), accesses, |queue| {
            // SAFETY: the range is the block, which is declared as written.
            unsafe { queue.fill(block.address, block.bytes, Pattern::One(poison)) }
        });
        done.map(drop)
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
        for point in block.history.come_home() {
            is_done = is_done && point.is_done()?;
        }
        if !is_done && count < MAX_AWAY {
            self.put(block, |class, block| class.away.push_front(block));
            return Ok(None);
        }
        self.timeline.sequence(Operation::named(&"reuse"), &mut [Access::new(&block, true)])?;
        block.history.come_home();
        Ok(Some(block))
    }

    #[cold]
    fn miss(
        self: &Arc<Self>,
        bytes: usize,
        place: &'static Location<'static>,
    ) -> Result<OwnedBlock> {
        let evicted = self.state.lock().make_room(bytes);
        drop(evicted);
        let tag = Arc::new(Tag::new(bytes, place));
        let (address, allocated) = self.memory.alloc(&self.timeline, &tag)?;
        let history = History::allocated(allocated, tag);
        let mut state = self.state.lock();
        state.held += bytes as u64;
        state.note_peak();
        drop(state);
        let (memory, origin) = (self.memory.clone(), Origin::Pool(self.clone()));
        Ok(OwnedBlock::new(Arc::new(Block {
            history,
            memory,
            address,
            bytes,
            is_pinned: false,
            origin,
        })))
    }

    /// Takes back a block that has no other owner.
    #[inline]
    pub(super) fn recycle(&self, block: Arc<Block>) {
        block.history.tag.iter().for_each(|tag| tag.retire());
        if block.history.has_left_home() {
            let away = block.history.come_home();
            // A failure here shows again when the block is reused or freed.
            away.iter().for_each(|point| _ = point.pin_down());
            if !away.is_empty() {
                return self.put(block, |class, block| class.away.push_back(block));
            }
        }
        self.put(block, |class, block| class.home.push(block));
    }

    #[inline]
    fn put(&self, block: Arc<Block>, store: impl FnOnce(&mut Class, Arc<Block>)) {
        let most = self.memory.device.properties.total_memory / CACHED_SHARE;
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if state.is_closed || state.cached + block.bytes as u64 > most {
            drop(guard);
            return drop(block);
        }
        state.cached += block.bytes as u64;
        state.clock += 1;
        let class = state.classes.entry(block.bytes).or_default();
        class.last_used = state.clock;
        store(class, block);
    }

    /// Notes that one of this stream's blocks is going back to the driver.
    pub(super) fn forget(&self, block: &Block) {
        self.state.lock().held -= block.bytes as u64;
    }

    pub(super) fn cached(&self) -> u64 {
        self.state.lock().cached
    }

    /// Gives every cached block to the driver, and tells how many bytes that was.
    pub(super) fn empty(&self) -> u64 {
        let mut state = self.state.lock();
        let (classes, bytes) =
            (std::mem::take(&mut state.classes), std::mem::take(&mut state.cached));
        state.peak_in_use = 0;
        drop(state);
        drop(classes);
        bytes
    }

    /// From now on, blocks that come back go straight to the driver.
    pub(crate) fn close(&self) {
        self.state.lock().is_closed = true;
        self.empty();
        self.memory.unregister(self);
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
        self.cached -= bytes as u64;
        self.note_peak();
        Some(block)
    }

    #[inline]
    fn note_peak(&mut self) {
        self.peak_in_use = self.peak_in_use.max(self.held - self.cached);
    }

    /// Takes out the blocks that have to go before `bytes` more are held.
    fn make_room(&mut self, bytes: usize) -> Vec<Arc<Block>> {
        let peak = self.peak_in_use.max(self.held - self.cached + bytes as u64);
        let allowed = peak + SLACK_BYTES.max(peak / SLACK_SHARE);
        let mut excess = (self.held + bytes as u64).saturating_sub(allowed);
        let mut evicted = Vec::new();
        while excess > 0 {
            self.classes.retain(|_, class| !class.home.is_empty() || !class.away.is_empty());
            // Large blocks free the most for a call of the driver; old ones are least likely missed.
            let worth = |size: usize, class: &Class| {
                size as u128 * u128::from(self.clock - class.last_used + 1)
            };
            let others = self.classes.iter_mut().filter(|(size, _)| **size != bytes);
            let Some((&size, class)) =
                others.max_by_key(|(size, class)| (worth(**size, class), **size))
            else {
                break;
            };
            while excess > 0
                && let Some(block) = class.home.pop().or_else(|| class.away.pop_front())
            {
                excess = excess.saturating_sub(size as u64);
                self.cached -= size as u64;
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
