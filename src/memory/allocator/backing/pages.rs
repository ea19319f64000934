//! Reserved addresses that are backed page by page. Idle pages move to where they are needed.
//!
//! Chunks are cut to fit the block that needs them, so that they can move later. That makes a first round
//! slower, as each chunk costs the driver the same time. Larger ones that reach ahead would be pinned by
//! the neighbours of dropped buffers.

use std::ops::Range;
use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::MutexGuard;

use super::Backing;
use crate::backend::Address;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::memory::allocator::Allocator;
use crate::memory::allocator::chunk::{Chunk, Purpose};
use crate::memory::allocator::heap::Heap;
use crate::memory::allocator::runs::Run;
use crate::memory::allocator::sizes::{Sizes, Tier};
use crate::memory::allocator::state::{State, Taken};
use crate::trace::Tag;

/// Memory may be reserved up to this share above the most that has been in use, and the allowance.
/// Beyond that, idle pages are moved.
const SPARE_SHARE: u64 = 64;
/// The allowance grows by this share of what is moved, so that a loop stops moving pages in the end.
const ALLOWANCE_SHARE: u64 = 32;
/// Before more chunks than this are created, the driver is asked whether it has them all.
const MANY_CHUNKS: usize = 32;

pub(super) struct Pages;

impl Backing for Pages {
    fn sizes(&self, context: &Context) -> Sizes {
        Sizes::in_pages(context)
    }

    fn has_pages(&self) -> bool {
        true
    }

    fn grow(
        &self,
        allocator: &Allocator,
        heap: usize,
        stream: u64,
        tag: &Arc<Tag>,
    ) -> Result<Taken> {
        let state = &mut *allocator.state.lock();
        let bytes = tag.bytes();
        let page = state.sizes.page;
        let tier = Sizes::tier(heap);
        let span = match tier {
            Tier::Device => state.check_limit(bytes).map(|()| state.sizes.span)?,
            Tier::Host => state.check_spill_limit(bytes).map(|()| state.sizes.span_with_spill())?,
        };
        let reserve = || state.runs.addresses.take(2 * span..=2 * span);
        let range = state.heaps[heap].find_or_extend(stream, bytes, page, reserve)?;
        let last = state.heaps[heap].free.take(range.clone());
        if tier == Tier::Device {
            state.high_water = state.high_water.max(state.needed() + bytes as u64);
        }
        let pages = state.sizes.pages_of(&range);
        let holes: Vec<_> = state.heaps[heap].holes.overlapping(&pages).cloned().collect();
        for hole in holes {
            let hole = hole.start.max(pages.start)..hole.end.min(pages.end);
            // The next block starts in the last page, and should not pin more than that.
            let whole = hole.end.min(range.end / page * page).max(hole.start);
            let parts = [hole.start..whole, whole..hole.end];
            if let Err(error) = state.back(&parts, Purpose::Heap(tier)) {
                state.heaps[heap].free.insert(range, last);
                return Err(error);
            }
            state.heaps[heap].holes.remove(hole);
        }
        Ok(match tier {
            Tier::Device => state.hand_out(heap, range, last, tag),
            Tier::Host => state.hand_out_spilled(range, last, tag),
        })
    }

    fn note_released(&self, heap: &mut Heap, run: Range<Address>) {
        heap.holes.insert(run);
    }

    fn release(&self, runs: Vec<Run>, state: MutexGuard<'_, State>) {
        // Their addresses must not be backed again before this.
        drop(runs);
        drop(state);
    }
}

impl State {
    /// Backs all of `ranges` with new chunks, or none. Idle pages make room if too many are reserved.
    pub(in crate::memory::allocator) fn back(
        &mut self,
        ranges: &[Range<Address>],
        purpose: Purpose,
    ) -> Result<()> {
        let missing: usize = ranges.iter().map(Range::len).sum();
        self.make_room(missing, purpose)?;
        let backed = self.create_chunks(ranges, missing, purpose);
        if backed.is_err() {
            ranges.iter().for_each(|range| self.runs.unmap(range.clone()));
        }
        self.count_dedicated();
        backed
    }

    /// One chunk of any size, on the device: of the spare pages if they fit, or else new. Idle pages make room likewise.
    pub(in crate::memory::allocator) fn create_whole(
        &mut self,
        bytes: usize,
        purpose: Purpose,
    ) -> Result<Arc<Chunk>> {
        if purpose == Purpose::Dedicated(Tier::Device) && self.spare.bytes() == bytes as u64 {
            self.admit_dedicated(bytes)?;
            if let Some(pages) = self.spare.take() {
                return Chunk::over(pages, &self.runs.meters, bytes, purpose);
            }
        }
        self.make_room(bytes, purpose)?;
        self.with_idle_pages(Tier::Device, bytes, |state| {
            Chunk::create(&state.context, &state.runs.meters, bytes, purpose)
        })
    }

    fn admit_dedicated(&mut self, bytes: usize) -> Result<()> {
        self.check_limit(bytes)?;
        self.high_water = self.high_water.max(self.needed() + bytes as u64);
        Ok(())
    }

    fn make_room(&mut self, missing: usize, purpose: Purpose) -> Result<()> {
        if purpose.tier() == Tier::Host {
            return self.make_room_on_host(missing);
        }
        if purpose != Purpose::Heap(Tier::Device) {
            self.admit_dedicated(missing)?;
        }
        let reserved = self.runs.meters.reserved.now() + missing as u64;
        let budget = self.high_water + self.high_water / SPARE_SHARE + self.allowance;
        let moved = self.release_pages(Tier::Device, reserved.saturating_sub(budget))?;
        self.allowance += moved / ALLOWANCE_SHARE;
        if missing > MANY_CHUNKS * self.sizes.chunk {
            let short = (missing as u64).saturating_sub(self.context.driver.free_memory()?);
            if self.release_pages(Tier::Device, short)? < short {
                return Err(Error::exhausted(format!("the driver lacks {}", ByteSize(short))));
            }
        }
        Ok(())
    }

    /// The host's pages are slow to make, so idle ones move only at the limit.
    fn make_room_on_host(&mut self, missing: usize) -> Result<()> {
        self.context.check_awake()?;
        let spilled = self.runs.meters.spilled.clone();
        let short = (spilled.now() + missing as u64).saturating_sub(spilled.most);
        if self.release_pages(Tier::Host, short)? < short {
            return Err(spilled.shortage());
        }
        Ok(())
    }

    fn create_chunks(
        &mut self,
        ranges: &[Range<Address>],
        mut missing: usize,
        purpose: Purpose,
    ) -> Result<()> {
        for range in ranges {
            for start in range.clone().step_by(self.sizes.chunk) {
                let chunk = start..range.end.min(start + self.sizes.chunk);
                let back = |state: &mut Self| state.runs.back(chunk.clone(), purpose);
                self.with_idle_pages(purpose.tier(), missing, back)?;
                missing -= chunk.len();
            }
        }
        Ok(())
    }

    /// Runs `attempt` again for as long as it finds no memory and idle pages can go back, `missing` bytes at a time.
    fn with_idle_pages<R>(
        &mut self,
        tier: Tier,
        missing: usize,
        attempt: impl Fn(&mut Self) -> Result<R>,
    ) -> Result<R> {
        loop {
            match attempt(self) {
                Err(error)
                    if error.is_exhausted() && self.release_pages(tier, missing as u64)? > 0 => {}
                result => return result,
            }
        }
    }

    /// Gives back idle pages until they come to `bytes`, and tells how many bytes those were.
    pub(in crate::memory::allocator) fn release_pages(
        &mut self,
        tier: Tier,
        bytes: u64,
    ) -> Result<u64> {
        let spare = if tier == Tier::Device && bytes > 0 { self.spare.release() } else { 0 };
        let rest = bytes.saturating_sub(spare);
        let idle = self.take_idle(tier, rest, |heap, run| Pages.note_released(heap, run))?;
        Ok(spare + idle.iter().map(|run| run.bytes as u64).sum::<u64>())
    }
}
