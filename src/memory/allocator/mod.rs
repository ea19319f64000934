//! A device's memory as a whole: the driver's pool, the limit, and what to do when it runs out.

pub(crate) mod cache;
mod peak;
mod usage;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytesize::ByteSize;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::backend::{Address, RawStream};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::memory::allocator::cache::Cache;
use crate::memory::allocator::peak::Peak;
use crate::memory::buffer::block::Block;
use crate::memory::pinned::arena::{Arena, Purpose};
use crate::memory::pinned::pinner::Pinner;
use crate::order::{Operation, Point, Registry, Timeline};
use crate::process::entry;
use crate::trace::Tag;

pub(crate) struct Memory {
    pub(crate) context: Arc<Context>,
    pub(crate) timelines: Registry,
    pub(crate) limit: u64,
    pub(crate) peak_in_use: Arc<Peak>,
    pub(crate) peak_cached: Arc<Peak>,
    pub(crate) pinner: Arc<Pinner>,
    staging: Arena,
    lent: Arena,
    pub(crate) ledger: Mutex<Ledger>,
    caches: Mutex<BTreeMap<u64, Weak<Cache>>>,
    peers: Mutex<BTreeMap<u32, bool>>,
}

/// Written only on the way to and from the driver, never by a cache's hit.
#[derive(Default)]
pub(crate) struct Ledger {
    /// The bytes of all blocks, in use or cached.
    pub(crate) held: u64,
    peak: u64,
    pub(crate) tags: FxHashMap<usize, Arc<Tag>>,
}

impl Memory {
    pub(crate) fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        let total = context.properties.total_memory;
        let (pinner, half) = (Pinner::new(context.clone()), context.settings.pinned_limit / 2);
        Ok(Arc::new(Self {
            timelines: Registry::new(context.clone())?,
            limit: context.settings.memory_limit.map_or(total, |limit| limit.min(total)),
            peak_in_use: Arc::default(),
            peak_cached: Arc::default(),
            staging: Arena::new(pinner.clone(), half),
            lent: Arena::new(pinner.clone(), half),
            pinner,
            ledger: Mutex::default(),
            caches: Mutex::default(),
            peers: Mutex::default(),
            context,
        }))
    }

    pub(crate) fn arena(&self, purpose: Purpose) -> &Arena {
        match purpose {
            Purpose::Staging => &self.staging,
            Purpose::User => &self.lent,
        }
    }

    pub(crate) fn register(&self, cache: &Arc<Cache>) {
        self.caches.lock().insert(cache.timeline.id, Arc::downgrade(cache));
    }

    pub(crate) fn unregister(&self, cache: &Cache) {
        self.caches.lock().remove(&cache.timeline.id);
    }

    pub(crate) fn caches(&self) -> Vec<Arc<Cache>> {
        self.caches.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// Takes `tag.bytes` from the driver in `timeline`'s order.
    pub(crate) fn alloc(
        &self,
        timeline: &Arc<Timeline>,
        tag: &Arc<Tag>,
    ) -> Result<(Address, Point)> {
        let bytes = tag.bytes as u64;
        let attempt = || {
            self.reserve(tag)?;
            let size = ByteSize(bytes);
            let name = format_args!("alloc of {size}");
            let done =
                timeline.submit(Operation::named(&name), &mut [], |raw| raw.alloc(tag.bytes));
            done.map(|(count, address)| (address, timeline.point(count)))
                .inspect_err(|_| self.unreserve(tag))
        };
        if bytes > self.limit {
            return Err(self.out_of_memory(bytes));
        }
        self.with_recovery(attempt).map_err(|error| match error.is_exhausted() {
            true => self.out_of_memory(bytes),
            false => error,
        })
    }

    fn reserve(&self, tag: &Arc<Tag>) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let held = ledger.held + tag.bytes as u64;
        if held > self.limit {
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

    /// Runs `attempt` again, with as much memory as can be had, if it finds none. Hold no lock.
    pub(crate) fn with_recovery<R>(&self, attempt: impl Fn() -> Result<R>) -> Result<R> {
        let mut result = attempt();
        // Other threads may fill their caches again between a round and its retry.
        for round in 0..4 {
            let Some(error) = result.as_ref().err().filter(|error| error.is_exhausted()) else {
                break;
            };
            entry::drop_deferred();
            if self.empty_caches() == 0 && round > 0 {
                break;
            }
            log::warn!("device {}: {error}; emptied the caches, and will retry", self.context.id());
            self.return_freed()?;
            result = attempt();
        }
        result
    }

    fn empty_caches(&self) -> u64 {
        self.caches().iter().map(|cache| cache.empty()).sum()
    }

    fn return_freed(&self) -> Result<()> {
        self.timelines.wait_for_frees().and(self.context.driver.trim())
    }

    /// Returns all memory that nothing uses, pinned memory too, to the system.
    pub(crate) fn trim(&self) -> Result<()> {
        self.empty_caches();
        self.return_freed()?;
        self.staging.trim()?;
        self.lent.trim()
    }

    /// Hands `block` to the driver, behind all its uses.
    pub(crate) fn free(&self, block: &Block, home: &Arc<Timeline>) {
        // SAFETY: the block has no owner left, and the free is ordered after its history.
        let free = |raw: &dyn RawStream| unsafe { raw.free(block.address) };
        let on = |timeline: &Arc<Timeline>| timeline.submit_free(&block.history, free);
        let free_stream = &self.timelines.free_stream;
        // The home stream is never made to wait for another one just to free.
        let is_home =
            !block.history.has_left_home() || block.history.pending_elsewhere().is_empty();
        let is_freed = is_home && on(home).is_ok();
        if !is_freed && on(free_stream).is_err() {
            block.history.drain();
            if let Err(error) = on(free_stream) {
                self.context.abandon("free a buffer", &error);
                log::error!("a drop could not return {}: {error}", ByteSize(block.bytes as u64));
            }
        }
        block.history.tag.iter().for_each(|tag| self.unreserve(tag));
        self.trace();
        // Nothing will allocate from a released device's pool again.
        if self.context.health.is_released() && self.caches.lock().is_empty() {
            _ = self.return_freed();
        }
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
