//! A device's memory: one policy of best fit, over pages, segments or separate allocations.
//!
//! Each stream has a small [`Cache`] of blocks in front of the device's one lock. Behind it lie the
//! [heaps](heap), and behind those the [`backing`]. Free memory keeps its history, so reuse is ordered
//! like any other use, and a page goes back to the driver only once its history has passed.
//!
//! An allocation takes the first of these that works:
//!
//! 1. a block of its size from the stream's cache;
//! 2. a free range that has its pages, and that no other stream may still use;
//! 3. the same, after asking which streams have finished, and after emptying all caches;
//! 4. a block that other streams still read, if this one is far ahead of them: it then waits for them;
//! 5. new memory from the backing;
//! 6. any of these, once the work on dropped buffers has ended;
//! 7. the host's pages, if it may [spill]. Those that are free already come before step 6.

mod addresses;
mod backing;
mod cache;
mod chunk;
mod heap;
mod meter;
mod peak;
mod recovery;
mod reserved;
mod runs;
mod sizes;
mod sleep;
mod spare;
mod spill;
mod state;
mod usage;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use bytesize::ByteSize;
use parking_lot::Mutex;

use self::backing::Backing;
pub(crate) use self::cache::Cache;
use self::chunk::Meters;
pub(super) use self::chunk::{Chunk, Purpose};
use self::peak::Peak;
use self::runs::Runs;
use self::sizes::Sizes;
pub(super) use self::sizes::Tier;
pub(super) use self::spare::Spare;
use self::state::{Entry, Freed, State, Taken};
pub(crate) use self::usage::Usage;
use super::buffer::Block;
use crate::backend::Address;
use crate::context::{Context, Point, Points, Timeline};
use crate::error::Result;
use crate::order::{Operation, Target};
use crate::trace::Tag;

/// A producer may run this many blocks of about one size ahead of the streams that read them.
const MOST_AHEAD: usize = 4;

pub(crate) struct Allocator {
    context: Arc<Context>,
    backing: &'static dyn Backing,
    pub(super) sizes: Sizes,
    peak_in_use: Arc<Peak>,
    peak_cached: Arc<Peak>,
    meters: Meters,
    /// How often a lack of memory has led to a retry, not counting allocations that may spill next.
    retries: AtomicU64,
    state: Mutex<State>,
    caches: Mutex<BTreeMap<u64, Weak<Cache>>>,
}

impl Allocator {
    pub(super) fn new(context: Arc<Context>) -> Result<Self> {
        let allocator = backing::open(&context, |backing| Self::over(&context, backing))?;
        allocator.check_spill_support()?;
        Ok(allocator)
    }

    fn over(context: &Arc<Context>, backing: &'static dyn Backing) -> Self {
        let sizes = backing.sizes(context);
        let meters = Meters::new(&sizes);
        let peak_in_use = Arc::<Peak>::default();
        let peak_cached = Arc::<Peak>::default();
        let runs = Runs::new(context.clone(), sizes.span, meters.clone());
        let parts = [peak_in_use.part(), peak_cached.part()];
        Self {
            context: context.clone(),
            backing,
            sizes,
            peak_in_use,
            peak_cached,
            meters,
            retries: AtomicU64::new(0),
            state: Mutex::new(State::new(context.clone(), sizes, runs, parts)),
            caches: Mutex::default(),
        }
    }

    /// See [`Backing::has_pages`].
    pub(crate) fn has_pages(&self) -> bool {
        self.backing.has_pages()
    }

    fn caches(&self) -> Vec<Arc<Cache>> {
        self.caches.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn close_caches(&self) {
        self.caches().iter().for_each(|cache| cache.close());
    }

    pub(super) fn empty_caches(&self) {
        self.caches().iter().for_each(|cache| cache.empty());
    }

    /// Memory of `tag`'s size for work on `timeline`, if a free range on the device has it.
    #[inline]
    fn take(&self, timeline: &Timeline, tag: &Arc<Tag>) -> Option<Taken> {
        let heap = self.sizes.heap(tag.bytes());
        self.state.lock().take(heap, timeline.id, tag)
    }

    /// Likewise by any means.
    #[cold]
    fn find(&self, timeline: &Arc<Timeline>, tag: &Arc<Tag>) -> Result<(Taken, Tier)> {
        self.or_spill(tag.bytes(), |tier| match tier {
            Tier::Device => match self.search(timeline, tag) {
                Err(error) if error.is_exhausted() => {
                    let spilled = self.state.lock().take_spilled(timeline.id, tag);
                    Ok((spilled.ok_or(error)?, Tier::Host))
                }
                found => Ok((found?, Tier::Device)),
            },
            Tier::Host => {
                self.state.lock().sweep(timeline.id)?;
                Ok((self.backing.grow(self, Sizes::SPILLED, timeline.id, tag)?, Tier::Host))
            }
        })
    }

    fn search(&self, timeline: &Arc<Timeline>, tag: &Arc<Tag>) -> Result<Taken> {
        let heap = self.sizes.heap(tag.bytes());
        let take = || {
            let mut state = self.state.lock();
            state.sweep(timeline.id).map(|()| state.take(heap, timeline.id, tag))
        };
        if let Some(taken) = take()? {
            return Ok(taken);
        }
        self.empty_caches();
        loop {
            if let Some(taken) = take()? {
                return Ok(taken);
            } else if !self.catch_up(heap, timeline, tag.bytes())? {
                break;
            }
        }
        let before = self.meters.reserved.peak();
        let grown = self.backing.grow(self, heap, timeline.id, tag);
        if self.meters.reserved.peak() > before {
            let size = ByteSize(self.meters.reserved.peak());
            log::debug!("device {}: the pool grows to {size}", self.context.id());
        }
        match grown {
            // A good layout is not worth a failure.
            Err(error) if error.is_exhausted() => {
                self.state.lock().take_any(timeline.id, tag).ok_or(error)
            }
            grown => grown,
        }
    }

    /// If `timeline` is far ahead of the readers of its blocks of about `bytes`, makes it wait for those
    /// of the oldest, which it can then reuse.
    fn catch_up(&self, heap: usize, timeline: &Arc<Timeline>, bytes: usize) -> Result<bool> {
        if !self.sizes.is_reused {
            return Ok(false);
        }
        let is_alike = |freed: &Freed| {
            freed.home == timeline.id
                && freed.heap == Some(heap)
                && (bytes / 2..=bytes.saturating_mul(2)).contains(&freed.range.len())
        };
        let oldest = self.state.lock().pending.take_oldest(MOST_AHEAD, is_alike);
        let Some((uses, freed)) = oldest else { return Ok(false) };
        let wait = |point: &Point| {
            let operation = Operation::named(&"reuse");
            let operation = if point.drain_if_lost() { operation } else { operation.after(point) };
            Target::internal(timeline).wait_for_conflicts(operation, &[])
        };
        let waits: Result<Points> = uses.iter().map(wait).collect();
        self.state.lock().put(freed, waits.clone().unwrap_or(uses));
        waits.map(|_| true)
    }

    /// Shortens a block of this allocator so that it ends at `at`, and gives the rest as a block that is
    /// freed on its own.
    pub(super) fn split(&self, block: &mut Block, at: Address) -> Block {
        let rest = at..block.range().end;
        let mut state = self.state.lock();
        let front = &state.blocks[&block.address];
        block.bytes -= rest.len();
        front.tag.resize(block.bytes);
        let place = front.tag.place().expect("the block is in use");
        let tag = Arc::new(Tag::new(rest.len(), place));
        let entry = Entry { tag: tag.clone(), ..*front };
        state.blocks.insert(at, entry);
        Block::new(&block.memory, rest, Some(tag), block.history().fork(), block.origin.clone())
    }

    /// Takes back a block that was allocated on the stream `home`. This never waits for a stream.
    #[inline]
    pub(super) fn free(&self, block: &Block, home: u64) {
        self.free_range(block.range(), home, block.history().pending(true));
    }

    #[inline]
    fn free_range(&self, range: Range<Address>, home: u64, uses: Points) {
        self.state.lock().free(range, home, uses);
        self.note_free();
    }

    #[inline]
    fn note_free(&self) {
        // Nothing will allocate on a released device again.
        if self.context.health.is_released() && self.caches.lock().is_empty() {
            _ = self.release_all_idle();
        }
        self.trace();
    }
}
