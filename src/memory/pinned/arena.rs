//! Pooled pinned memory. Pinning is slow and unpinning waits for the whole device, so slabs are
//! pinned on first need and then cut up and joined again until a trim.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::{Mutex, MutexGuard};

use super::pinner::{Pinner, Slab};
use crate::backend::Address;
use crate::context::Pending;
use crate::error::Result;
use crate::memory::buffer::{Block, Origin};

const SLAB_BYTES: usize = 4 << 20;
/// With this much in flight the link is busy, and waiting a moment is cheaper than pinning more.
const BUSY_BYTES: usize = 12 << 20;
/// The ranges in flight are looked at after this many, also while there is room.
const RECLAIM_PERIOD: u64 = 256;

/// When an arena may pin another slab, within its limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    Allowed,
    UnlessBusy,
}

pub(super) struct Arena {
    pinner: Arc<Pinner>,
    limit: usize,
    pub(super) slab_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    slabs: Slabs,
    /// The bytes of the slabs, and of those being pinned.
    pinned: usize,
    /// Ranges that were given back while copies still used them, and their bytes in all.
    in_flight: Pending<(Address, usize)>,
    in_flight_bytes: usize,
}

#[derive(Default)]
struct Slabs {
    slabs: BTreeMap<Address, Slab>,
    /// The free ranges, by address and by size.
    free: BTreeMap<Address, usize>,
    by_size: BTreeSet<(usize, Address)>,
}

impl Arena {
    pub(super) fn new(pinner: Arc<Pinner>, limit: usize) -> Arc<Self> {
        let slab_bytes = SLAB_BYTES.min(1 << limit.ilog2());
        Arc::new(Self { pinner, limit, slab_bytes, state: Mutex::default() })
    }

    pub(super) fn has_slabs(&self) -> bool {
        self.state.lock().pinned > 0
    }

    /// A free range, from a new slab if need be and allowed.
    pub(super) fn take(&self, bytes: usize, growth: Growth) -> Result<Option<Address>> {
        let mut state = self.state.lock();
        if let Some(address) = state.slabs.cut(bytes) {
            return Ok(Some(address));
        }
        state.reclaim()?;
        if let Some(address) = state.slabs.cut(bytes) {
            return Ok(Some(address));
        }
        let size = bytes.checked_next_power_of_two().unwrap_or(bytes).max(self.slab_bytes);
        let is_busy = state.in_flight_bytes >= BUSY_BYTES;
        if size > self.limit - state.pinned || (growth == Growth::UnlessBusy && is_busy) {
            return Ok(None);
        }
        state.pinned += size;
        let slab = MutexGuard::unlocked(&mut state, || self.pinner.pin(size));
        let slab = slab.inspect_err(|_| state.pinned -= size)?;
        let address = slab.address();
        state.slabs.slabs.insert(address, slab);
        state.slabs.join(address + bytes, size - bytes);
        drop(state);
        log::debug!("device {}: pinned {} more", self.pinner.context.id(), ByteSize(size as u64));
        Ok(Some(address))
    }

    /// Unpins the slabs that nothing uses.
    pub(super) fn trim(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.reclaim()?;
        let idle = state.slabs.take_idle();
        state.pinned -= idle.iter().map(|slab| slab.bytes).sum::<usize>();
        drop(state);
        Ok(())
    }
}

impl Origin for Arena {
    fn free(&self, block: &Block) {
        let (uses, mut state) = (block.history().pending(true), self.state.lock());
        match state.in_flight.push(uses, (block.address, block.bytes)) {
            Some((address, bytes)) => state.slabs.join(address, bytes),
            None => state.in_flight_bytes += block.bytes,
        }
        if state.in_flight.pushed().is_multiple_of(RECLAIM_PERIOD) {
            // A failure shows again when the ranges are needed.
            _ = state.reclaim();
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.state.get_mut().in_flight.drain().for_each(drop);
    }
}

impl State {
    /// Frees the ranges whose copies are done.
    fn reclaim(&mut self) -> Result<()> {
        self.in_flight.take_done(|(address, bytes)| {
            self.in_flight_bytes -= bytes;
            self.slabs.join(address, bytes);
        })
    }
}

impl Slabs {
    fn add_free(&mut self, address: Address, bytes: usize) {
        if bytes > 0 {
            self.free.insert(address, bytes);
            self.by_size.insert((bytes, address));
        }
    }

    /// Gives the bytes of the free range that started at `address`, or 0.
    fn remove_free(&mut self, address: Address) -> usize {
        let bytes = self.free.remove(&address).unwrap_or(0);
        self.by_size.remove(&(bytes, address));
        bytes
    }

    /// Takes `bytes` from the smallest free range that has them.
    fn cut(&mut self, bytes: usize) -> Option<Address> {
        let &(_, address) = self.by_size.range((bytes, 0)..).next()?;
        let rest = self.remove_free(address) - bytes;
        self.add_free(address + bytes, rest);
        Some(address)
    }

    /// Frees a range, and joins it with its neighbours in the same slab.
    fn join(&mut self, mut address: Address, mut bytes: usize) {
        if bytes == 0 {
            return;
        }
        if !self.slabs.contains_key(&(address + bytes)) {
            bytes += self.remove_free(address + bytes);
        }
        if !self.slabs.contains_key(&address)
            && let Some((&before, &size)) = self.free.range(..address).next_back()
            && before + size == address
        {
            (address, bytes) = (before, bytes + self.remove_free(before));
        }
        self.add_free(address, bytes);
    }

    fn take_idle(&mut self) -> Vec<Slab> {
        let is_idle =
            |(address, slab): &(Address, Slab)| self.free.get(address) == Some(&slab.bytes);
        let (idle, used): (BTreeMap<_, _>, _) =
            std::mem::take(&mut self.slabs).into_iter().partition(is_idle);
        self.slabs = used;
        idle.into_values().inspect(|slab| _ = self.remove_free(slab.address())).collect()
    }
}
