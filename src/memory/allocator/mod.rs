//! A device's memory as a whole: the driver's pool, the limit, and what to do when it runs out.
//!
//! The driver's stream-ordered pool defragments well, but takes about a microsecond a round trip. In
//! front of it, each stream has a bounded [`Cache`] of blocks. A block keeps its history from one
//! owner to the next, so reuse is ordered like any other use.

mod cache;
mod frees;
mod peak;
mod temporaries;
mod usage;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytesize::ByteSize;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub(crate) use self::cache::Cache;
use self::frees::Frees;
use self::peak::Peak;
pub(crate) use self::temporaries::Temporaries;
use super::buffer::Block;
use crate::backend::Address;
use crate::context::{Context, Point, Timeline};
use crate::error::{Error, Result};
use crate::order::{Operation, Target};
use crate::process::{Backoff, deferred};
use crate::trace::Tag;

pub(crate) struct Allocator {
    context: Arc<Context>,
    pub(crate) limit: u64,
    peak_in_use: Arc<Peak>,
    peak_cached: Arc<Peak>,
    ledger: Mutex<Ledger>,
    caches: Mutex<BTreeMap<u64, Weak<Cache>>>,
    frees: Frees,
    peers: Mutex<BTreeMap<u32, bool>>,
}

/// Written only on the way to and from the driver, never by a cache's hit.
#[derive(Default)]
struct Ledger {
    /// The bytes of all blocks, in use or cached.
    held: u64,
    peak: u64,
    tags: FxHashMap<usize, Arc<Tag>>,
}

impl Allocator {
    pub(super) fn new(context: Arc<Context>) -> Result<Self> {
        let total = context.properties.total_memory;
        Ok(Self {
            limit: context.settings.memory_limit.map_or(total, |limit| limit.min(total)),
            peak_in_use: Arc::default(),
            peak_cached: Arc::default(),
            ledger: Mutex::default(),
            caches: Mutex::default(),
            frees: Frees::new(context.clone())?,
            peers: Mutex::default(),
            context,
        })
    }

    fn caches(&self) -> Vec<Arc<Cache>> {
        self.caches.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn close_caches(&self) {
        self.caches().iter().for_each(|cache| cache.close());
    }

    /// Takes `tag.bytes` from the driver in `timeline`'s order.
    fn alloc(&self, timeline: &Arc<Timeline>, tag: &Arc<Tag>) -> Result<(Address, Point)> {
        let bytes = tag.bytes as u64;
        let attempt = || {
            self.reserve(tag)?;
            let size = ByteSize(bytes);
            let name = format_args!("alloc of {size}");
            let done = Target::internal(timeline)
                .submit(Operation::named(&name), &[], |raw| raw.alloc(tag.bytes));
            done.map(|(count, address)| (address, timeline.point(count)))
                .inspect_err(|_| self.unreserve(tag))
        };
        if bytes > self.limit {
            return Err(self.out_of_memory(bytes));
        }
        self.frees.collect_for(timeline)?;
        self.with_recovery(attempt).map_err(|error| match error.is_exhausted() {
            true => self.out_of_memory(bytes).caused_by(error),
            false => error,
        })
    }

    fn reserve(&self, tag: &Arc<Tag>) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let held = ledger.held + tag.bytes as u64;
        if held + self.frees.bytes() > self.limit {
            return Err(Error::exhausted(format!("the memory limit is {}", ByteSize(self.limit))));
        }
        ledger.held = held;
        ledger.tags.insert(Arc::as_ptr(tag).addr(), tag.clone());
        if held > ledger.peak {
            ledger.peak = held;
            drop(ledger);
            log::debug!("device {}: the pool grows to {}", self.context.id(), ByteSize(held));
        }
        Ok(())
    }

    fn unreserve(&self, tag: &Arc<Tag>) {
        let mut ledger = self.ledger.lock();
        ledger.held -= tag.bytes as u64;
        ledger.tags.remove(&Arc::as_ptr(tag).addr());
    }

    /// Runs `attempt` again, with more memory, for as long as it finds none and more can be had. Hold
    /// no lock.
    #[inline]
    pub(crate) fn with_recovery<R>(&self, attempt: impl Fn() -> Result<R>) -> Result<R> {
        match attempt() {
            Err(error) if error.is_exhausted() => self.recover(error, attempt),
            result => result,
        }
    }

    #[cold]
    fn recover<R>(&self, mut shortage: Error, attempt: impl Fn() -> Result<R>) -> Result<R> {
        // Other threads may fill their caches again between a round and its retry.
        let mut earlier = None;
        for _ in 0..4 {
            deferred::run();
            self.empty_caches();
            let horizon = self.frees.horizon();
            if earlier.replace(horizon) == Some(horizon) {
                break;
            }
            log::warn!(
                "device {}: {shortage}; emptied the caches, and will retry",
                self.context.id()
            );
            // It retries as frees finish, since the last of them may be behind a stalled stream.
            let (mut last, mut backoff) = (usize::MAX, Backoff::default());
            while last > 0 {
                let left = self.frees.left_before(horizon)?;
                if left == std::mem::replace(&mut last, left) {
                    backoff.pause();
                    continue;
                }
                self.frees.trim()?;
                match attempt() {
                    Err(error) if error.is_exhausted() => shortage = error,
                    result => return result,
                }
            }
        }
        Err(shortage)
    }

    fn empty_caches(&self) {
        self.caches().iter().for_each(|cache| cache.empty());
    }

    /// Returns all memory that nothing uses to the system, once the work on it is done.
    pub(super) fn trim(&self) -> Result<()> {
        self.empty_caches();
        self.frees.wait().and(self.frees.trim())
    }

    /// Hands to the driver the memory of dropped blocks whose work is done by now.
    pub(crate) fn collect(&self) -> Result<()> {
        self.frees.collect()
    }

    /// Takes back a block that was allocated on `home`. This never waits for a stream.
    fn free(&self, block: &Block, home: &Timeline) {
        let mut uses = block.history().pending(true);
        uses.sort_by_key(|point| !point.is_on(home));
        self.frees.push(uses, block.address, block.bytes);
        self.forget(block);
        // Nothing will allocate from a released device's pool again.
        if self.context.health.is_released() && self.caches.lock().is_empty() {
            _ = self.frees.trim();
        }
    }

    fn forget(&self, block: &Block) {
        block.resource.tag.iter().for_each(|tag| self.unreserve(tag));
        self.trace();
    }

    /// Whether `peer` can copy to and from this memory directly.
    pub(crate) fn is_shared_with(&self, peer: u32) -> Result<bool> {
        let mut peers = self.peers.lock();
        if let Some(&is_shared) = peers.get(&peer) {
            return Ok(is_shared);
        }
        let is_shared = self.context.driver.share_with(peer)?;
        if !is_shared {
            log::warn!(
                "device {peer} cannot reach device {}: copies go through the host",
                self.context.id()
            );
        }
        Ok(*peers.entry(peer).or_insert(is_shared))
    }
}
