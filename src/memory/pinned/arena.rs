//! Pooled pinned memory. Pinning is slow and unpinning waits for the whole device, so slabs are
//! pinned on first need and then cut up and joined again until a trim.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::backend::{ALIGNMENT, Address};
use crate::error::Result;
use crate::memory::allocator::Memory;
use crate::memory::buffer::block::{Block, Origin};
use crate::memory::pinned::pinner::{Pinner, Slab};
use crate::order::{Point, count_done};
use crate::process::Backoff;

const SLAB_BYTES: usize = 4 << 20;
/// With this much in flight the link is busy, and waiting a moment is cheaper than pinning more.
const BUSY_BYTES: usize = 12 << 20;

/// Each purpose has its own arena, so that what users hold can never starve a copy.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Staging,
    User,
}

type Points = SmallVec<[Point; 2]>;

pub(crate) struct Arena {
    pinner: Arc<Pinner>,
    limit: usize,
    slab_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    slabs: BTreeMap<Address, Slab>,
    /// The bytes of the slabs, and of those being pinned.
    pinned: usize,
    free: BTreeMap<Address, usize>,
    /// Ranges that were given back while copies still used them.
    in_flight: Vec<(Address, usize, Points)>,
}

impl Arena {
    pub(crate) fn new(pinner: Arc<Pinner>, limit: usize) -> Self {
        let slab_bytes = SLAB_BYTES.min(1 << limit.ilog2());
        Self { pinner, limit, slab_bytes, state: Mutex::default() }
    }

    /// A free range, from a new slab if need be. `None` if the limit allows none, or if the caller
    /// is `patient` and much is about to come back.
    fn take(&self, bytes: usize, patient: bool) -> Result<Option<Address>> {
        let mut state = self.state.lock();
        if let Some(address) = state.cut(bytes) {
            return Ok(Some(address));
        }
        reclaim(&mut state)?;
        if let Some(address) = state.cut(bytes) {
            return Ok(Some(address));
        }
        let size = bytes.checked_next_power_of_two().unwrap_or(bytes).max(self.slab_bytes);
        let is_busy = || state.in_flight.iter().map(|range| range.1).sum::<usize>() >= BUSY_BYTES;
        if size > self.limit - state.pinned || (patient && is_busy()) {
            return Ok(None);
        }
        state.pinned += size;
        let slab = MutexGuard::unlocked(&mut state, || self.pinner.pin(size));
        let slab = slab.inspect_err(|_| state.pinned -= size)?;
        let address = slab.address();
        state.slabs.insert(address, slab);
        state.join(address + bytes, size - bytes);
        drop(state);
        log::debug!("device {}: pinned {} more", self.pinner.context.id(), ByteSize(size as u64));
        Ok(Some(address))
    }

    pub(crate) fn give_back(&self, address: Address, bytes: usize, pending: Points) {
        // A failure here shows again when the range is reclaimed.
        pending.iter().for_each(|point| _ = point.request_event());
        let mut state = self.state.lock();
        match pending.is_empty() {
            true => state.join(address, bytes),
            false => state.in_flight.push((address, bytes, pending)),
        }
    }

    /// Unpins the slabs that nothing uses.
    pub(crate) fn trim(&self) -> Result<()> {
        let mut guard = self.state.lock();
        reclaim(&mut guard)?;
        let state = &mut *guard;
        let (idle, used): (BTreeMap<_, _>, _) = std::mem::take(&mut state.slabs)
            .into_iter()
            .partition(|(address, slab)| state.free.get(address) == Some(&slab.bytes));
        state.slabs = used;
        for (address, slab) in &idle {
            state.free.remove(address);
            state.pinned -= slab.bytes;
        }
        drop(guard);
        Ok(())
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.state.get_mut().in_flight.iter().flat_map(|range| &range.2).for_each(Point::drain);
    }
}

/// Frees the ranges whose copies are done, or were those of a device that is lost.
fn reclaim(state: &mut MutexGuard<'_, State>) -> Result<()> {
    let mut points: Vec<Point> =
        state.in_flight.iter().flat_map(|range| &range.2).cloned().collect();
    let mut drained = Vec::new();
    MutexGuard::unlocked(state, || -> Result<()> {
        points.sort_by_key(|point| (point.timeline.id, point.count));
        for stream in points.chunk_by(|a, b| a.timeline.id == b.timeline.id) {
            if let Some(last) = stream.last().filter(|last| last.is_lost()) {
                last.drain();
                drained.push(last.clone());
                continue;
            }
            // Asking marks the points that have passed.
            count_done(stream, Point::is_done)?;
        }
        Ok(())
    })?;
    let is_over = |point: &Point| {
        let covers =
            |last: &Point| last.timeline.id == point.timeline.id && last.count >= point.count;
        point.has_passed() || drained.iter().any(covers)
    };
    for range in std::mem::take(&mut state.in_flight) {
        match range.2.iter().all(is_over) {
            true => state.join(range.0, range.1),
            false => state.in_flight.push(range),
        }
    }
    Ok(())
}

impl State {
    /// Takes `bytes` from the smallest free range that has them.
    fn cut(&mut self, bytes: usize) -> Option<Address> {
        let fitting = self.free.iter().filter(|range| *range.1 >= bytes);
        let (&address, &size) = fitting.min_by_key(|range| range.1)?;
        self.free.remove(&address);
        if size > bytes {
            self.free.insert(address + bytes, size - bytes);
        }
        Some(address)
    }

    /// Frees a range, and joins it with its neighbours in the same slab.
    fn join(&mut self, mut address: Address, mut bytes: usize) {
        if bytes == 0 {
            return;
        }
        if !self.slabs.contains_key(&(address + bytes)) {
            bytes += self.free.remove(&(address + bytes)).unwrap_or(0);
        }
        if !self.slabs.contains_key(&address)
            && let Some((&before, &size)) = self.free.range(..address).next_back()
            && before + size == address
        {
            (address, bytes) = (before, bytes + size);
        }
        self.free.insert(address, bytes);
    }
}

impl Memory {
    /// The most bytes of one staging slot.
    pub(crate) fn slot_bytes(&self) -> usize {
        self.arena(Purpose::Staging).slab_bytes
    }

    fn take_pinned(
        self: &Arc<Self>,
        purpose: Purpose,
        bytes: usize,
        patient: bool,
        place: Option<&'static Location<'static>>,
    ) -> Result<Option<Arc<Block>>> {
        self.context.health.check()?;
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let block = |address| {
            Block::outside_pool(self, (address, bytes), true, Origin::Arena(purpose), place)
        };
        Ok(self.arena(purpose).take(bytes, patient)?.map(block))
    }

    /// A staging slot of at most [`slot_bytes`](Self::slot_bytes), if one can be had at once.
    pub(crate) fn try_slot(self: &Arc<Self>, bytes: usize) -> Result<Option<Arc<Block>>> {
        self.take_pinned(Purpose::Staging, bytes, true, None)
    }

    /// Waits for a staging slot. Hold no other one meanwhile.
    pub(crate) fn slot(self: &Arc<Self>, bytes: usize) -> Result<Arc<Block>> {
        let mut backoff = Backoff::default();
        loop {
            if let Some(slot) =
                self.take_pinned(Purpose::Staging, bytes, !backoff.is_sleeping(), None)?
            {
                return Ok(slot);
            }
            backoff.pause();
        }
    }

    /// Pinned memory for a user to hold, if the limit allows.
    pub(crate) fn alloc_for_user(
        self: &Arc<Self>,
        bytes: usize,
        place: Option<&'static Location<'static>>,
    ) -> Result<Option<Arc<Block>>> {
        self.take_pinned(Purpose::User, bytes, false, place)
    }
}
