//! All that lies under the allocator's lock: the heaps, the blocks cut from them, and what is on its way
//! back. The driver's calls that are made here do not wait for the device.

use std::ops::Range;
use std::sync::Arc;

use bytesize::ByteSize;
use rustc_hash::FxHashMap;

use super::chunk::Meters;
use super::heap::{Heap, LastUse};
use super::peak::Part;
use super::runs::{Run, Runs};
use super::sizes::{Sizes, Tier};
use super::spare::WeakSpare;
use crate::backend::Address;
use crate::context::{Context, Pending, Point, Points, keep_latest};
use crate::error::{Error, Result};
use crate::memory::free_ranges::NOBODY;
use crate::trace::Tag;

/// The allowance starts at this many pages.
const FIRST_ALLOWANCE: u64 = 8;

/// A block's memory, and the last use that its first one must wait for.
pub(super) type Taken = (Address, Option<Point>);

/// A block that is in use, or in a stream's cache.
pub(super) struct Entry {
    pub(super) tag: Arc<Tag>,
    /// `None` if it has addresses of its own.
    pub(super) heap: Option<usize>,
    /// Its contents never matter between two operations, so a sleep need not save them.
    pub(super) is_scratch: bool,
}

/// The memory of a block that is gone.
pub(super) struct Freed {
    pub(super) range: Range<Address>,
    pub(super) heap: Option<usize>,
    /// The stream that had allocated it.
    pub(super) home: u64,
}

pub(super) struct State {
    pub(super) pending: Pending<Freed>,
    pub(super) heaps: [Heap; Sizes::HEAPS + 1],
    pub(super) blocks: FxHashMap<Address, Entry>,
    /// The bytes of the blocks that are cut from the heaps on the device, and from the one on the host.
    held: u64,
    pub(super) held_on_host: u64,
    /// What blocks have given back to the heaps, less what has been taken from them since.
    pub(super) kept: Part,
    /// Follows the meters of the chunks outside the heaps.
    dedicated: Part,
    /// The most that has been needed since the last trim.
    pub(super) high_water: u64,
    /// How much more than that may be reserved before idle pages move.
    pub(super) allowance: u64,
    /// How many blocks have come back in all.
    pub(super) frees: u64,
    /// While contents are saved or restored no page goes back, and such blocks wait here.
    pub(super) paused: Option<Vec<Freed>>,
    pub(super) spare: WeakSpare,
    pub(super) runs: Runs,
    pub(super) sizes: Sizes,
    pub(super) context: Arc<Context>,
}

impl State {
    pub(super) fn new(
        context: Arc<Context>,
        sizes: Sizes,
        runs: Runs,
        [dedicated, kept]: [Part; 2],
    ) -> Self {
        Self {
            pending: Pending::default(),
            heaps: Default::default(),
            blocks: FxHashMap::default(),
            held: 0,
            held_on_host: 0,
            kept,
            dedicated,
            high_water: 0,
            allowance: FIRST_ALLOWANCE * sizes.page as u64,
            frees: 0,
            paused: None,
            spare: WeakSpare::default(),
            runs,
            sizes,
            context,
        }
    }

    /// The bytes in use on the device, with those in the streams' caches.
    #[inline]
    pub(super) fn needed(&self) -> u64 {
        self.held + self.runs.meters.dedicated.now()
    }

    pub(super) fn check_limit(&self, bytes: usize) -> Result<()> {
        self.context.check_awake()?;
        if self.needed() + bytes as u64 > self.sizes.limit {
            let limit = ByteSize(self.sizes.limit);
            return Err(Error::exhausted(format!("the memory limit is {limit}")));
        }
        Ok(())
    }

    /// The best fit in `heap`, if that costs `stream` no wait and no new memory.
    #[inline]
    pub(super) fn take(&mut self, heap: usize, stream: u64, tag: &Arc<Tag>) -> Option<Taken> {
        self.take_with(heap, tag, |heap| heap.find(stream, tag.bytes()))
    }

    /// Likewise for any fit in any heap.
    pub(super) fn take_any(&mut self, stream: u64, tag: &Arc<Tag>) -> Option<Taken> {
        (0..Sizes::HEAPS)
            .find_map(|heap| self.take_with(heap, tag, |heap| heap.find_any(stream, tag.bytes())))
    }

    #[inline]
    fn take_with(
        &mut self,
        heap: usize,
        tag: &Arc<Tag>,
        find: impl FnOnce(&Heap) -> Option<Range<Address>>,
    ) -> Option<Taken> {
        if !self.sizes.is_reused || self.needed() + tag.bytes() as u64 > self.sizes.limit {
            return None;
        }
        let range = find(&self.heaps[heap])?;
        let last = self.heaps[heap].free.take(range.clone());
        Some(self.hand_out(heap, range, last, tag))
    }

    #[inline]
    pub(super) fn hand_out(
        &mut self,
        heap: usize,
        range: Range<Address>,
        last: Option<LastUse>,
        tag: &Arc<Tag>,
    ) -> Taken {
        self.held += range.len() as u64;
        self.high_water = self.high_water.max(self.needed());
        self.forget_kept(range.len() as u64);
        let entry = Entry { tag: tag.clone(), heap: Some(heap), is_scratch: false };
        self.blocks.insert(range.start, entry);
        (range.start, last.filter(|last| last.reaches(&range)).map(|last| last.point))
    }

    #[inline]
    fn forget_kept(&mut self, bytes: u64) {
        self.kept.subtract(bytes.min(self.kept.get()));
    }

    /// Call after chunks outside the heaps have come or gone.
    pub(super) fn count_dedicated(&mut self) {
        let Meters { dedicated, dedicated_on_host, .. } = &self.runs.meters;
        let now = dedicated.now() + dedicated_on_host.now();
        let counted = self.dedicated.get();
        if now > counted {
            self.dedicated.add(now - counted)
        } else {
            self.dedicated.subtract(counted - now)
        }
    }

    /// Takes out runs of `tier` that are free, and whose work is over, until they come to `bytes`.
    /// `note_released` tells the heap of each.
    pub(super) fn take_idle(
        &mut self,
        tier: Tier,
        bytes: u64,
        note_released: impl Fn(&mut Heap, Range<Address>),
    ) -> Result<Vec<Run>> {
        let mut idle = Vec::new();
        if bytes == 0 || self.paused.is_some() {
            return Ok(idle);
        }
        let mut sum = 0;
        let (on_device, on_host) = self.heaps.split_at_mut(Sizes::SPILLED);
        let heaps = if tier == Tier::Device { on_device } else { on_host };
        for heap in heaps.iter_mut().rev() {
            let mut found = Vec::new();
            let large = heap.free.iter().rev().filter(|(range, _)| range.len() >= self.sizes.page);
            'ranges: for (range, last) in large {
                for (run, _) in
                    self.runs.starting_in(range.clone()).rev().filter(|run| run.0.end <= range.end)
                {
                    if sum >= bytes {
                        break 'ranges;
                    }
                    let last = last.as_ref().filter(|last| last.reaches(&run));
                    if last.map_or(Ok(true), |last| last.point.is_over())? {
                        sum += run.len() as u64;
                        found.push(run);
                    }
                }
            }
            for run in found {
                idle.push(self.runs.remove(run.start));
                note_released(heap, run);
            }
        }
        if tier == Tier::Device {
            self.forget_kept(sum);
        }
        Ok(idle)
    }

    /// Starts the statistics of idle memory afresh.
    pub(super) fn note_trim(&mut self) {
        self.forget_kept(u64::MAX);
        self.high_water = self.needed();
        self.allowance = FIRST_ALLOWANCE * self.sizes.page as u64;
    }

    /// Takes back the block at `range`, which was allocated on `home`, and may be in use until `uses`.
    #[inline]
    pub(super) fn free(&mut self, range: Range<Address>, home: u64, uses: Points) {
        let heap = self.blocks.remove(&range.start).and_then(|entry| entry.heap);
        self.frees += 1;
        if heap.is_some() {
            self.held -= range.len() as u64;
            self.kept.add(range.len() as u64);
        }
        self.put(Freed { range, heap, home }, uses);
    }

    #[inline]
    pub(super) fn put(&mut self, freed: Freed, mut uses: Points) {
        keep_latest(&mut uses);
        if let Some(heap) = freed.heap
            && uses.iter().all(|point| point.timeline.id == freed.home)
        {
            let last = uses.pop().map(|point| LastUse { point, hull: freed.range.clone() });
            return self.heaps[heap].free.insert(freed.range, last);
        }
        let mut done = Vec::from_iter(self.pending.push(uses, freed));
        // A failure leaves them for a later call, which reports it.
        _ = self.pending.take_some(|freed| done.push(freed));
        self.put_idle(done);
    }

    pub(super) fn resume_releases(&mut self) {
        let idle = self.paused.take();
        self.put_idle(idle.unwrap_or_default());
    }

    fn put_idle(&mut self, idle: Vec<Freed>) {
        if let Some(paused) = &mut self.paused {
            return paused.extend(idle);
        }
        for Freed { range, heap, .. } in idle {
            match heap {
                Some(heap) => self.heaps[heap].free.insert(range, None),
                None => {
                    self.runs.unreserve(range);
                    self.count_dedicated();
                }
            }
        }
    }

    /// Takes back the blocks that were dropped in use by several streams, as far as those are done.
    pub(super) fn collect(&mut self) -> Result<()> {
        let mut done = Vec::new();
        let result = self.pending.take_done(|freed| done.push(freed));
        self.put_idle(done);
        result
    }

    /// Lets `stream` have all that other streams are done with.
    pub(super) fn sweep(&mut self, stream: u64) -> Result<()> {
        self.collect()?;
        self.heaps.iter_mut().try_for_each(|heap| heap.sweep(stream))
    }

    /// Like [`sweep`](Self::sweep), for all streams.
    pub(super) fn sweep_all(&mut self) -> Result<()> {
        self.sweep(NOBODY)
    }

    /// What free memory waits for.
    pub(super) fn points(&self) -> impl Iterator<Item = &Point> {
        self.heaps.iter().flat_map(Heap::points).chain(self.pending.points())
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.points().for_each(Point::drain);
    }
}
