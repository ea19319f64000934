//! A piece of memory with its history, and what becomes of it when its last owner is gone.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{self, Ordering::Acquire};

use parking_lot::MutexGuard;

use crate::backend::{Address, RawAccess};
use crate::memory::allocator::Memory;
use crate::memory::allocator::cache::Cache;
use crate::memory::pinned::arena::Purpose;
use crate::order::{Access, History, Resource};
use crate::trace::Tag;

/// Shared only between one buffer, or the chunks cut from it, and the graphs that touch it.
pub(crate) struct Block {
    pub(crate) history: History,
    pub(crate) memory: Arc<Memory>,
    pub(crate) address: Address,
    pub(crate) bytes: usize,
    /// Host memory, which every device of the manager can reach.
    pub(crate) is_pinned: bool,
    pub(crate) origin: Origin,
}

pub(crate) enum Origin {
    /// The driver's pool, through this stream's cache.
    Pool(Arc<Cache>),
    Chunk(Arc<Block>),
    Arena(Purpose),
    /// Dropping the value frees the memory.
    Owner(#[allow(dead_code)] Box<dyn Send + Sync>),
}

impl Block {
    /// A block that is not from the driver's pool, and has not been used.
    pub(crate) fn outside_pool(
        memory: &Arc<Memory>,
        (address, bytes): (Address, usize),
        is_pinned: bool,
        origin: Origin,
        place: Option<&'static Location<'static>>,
    ) -> Arc<Self> {
        let tag = place.map(|place| Arc::new(Tag::new(bytes, place)));
        let history = History::new(memory.context.clone(), tag);
        Arc::new(Self { history, memory: memory.clone(), address, bytes, is_pinned, origin })
    }

    pub(crate) fn region(self: &Arc<Self>, bytes: usize) -> Region<'_> {
        Region { block: self, address: self.address, bytes }
    }
}

impl Resource for Block {
    #[inline]
    fn history(&self) -> &History {
        &self.history
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        match &self.origin {
            Origin::Pool(cache) => cache.free(self),
            Origin::Chunk(parent) => parent.history.merge(&self.history),
            Origin::Arena(purpose) => {
                self.memory.arena(*purpose).give_back(
                    self.address,
                    self.bytes,
                    self.history.pending(true),
                );
            }
            Origin::Owner(_) => self.history.drain(),
        }
    }
}

/// A buffer's hold on its block. If no graph shares the block, dropping this caches it.
pub(crate) struct OwnedBlock(ManuallyDrop<Arc<Block>>);

impl OwnedBlock {
    #[inline]
    pub(crate) fn new(block: Arc<Block>) -> Self {
        Self(ManuallyDrop::new(block))
    }

    #[inline]
    pub(crate) fn into_shared(self) -> Arc<Block> {
        // SAFETY: `self` is not dropped, so the block is taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl Deref for OwnedBlock {
    type Target = Arc<Block>;

    #[inline]
    fn deref(&self) -> &Arc<Block> {
        &self.0
    }
}

impl Drop for OwnedBlock {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the block is taken once, here.
        let block = unsafe { ManuallyDrop::take(&mut self.0) };
        // There are no weak references, so a count of one cannot rise again.
        if let (Origin::Pool(cache), 1) = (&block.origin, Arc::strong_count(&block)) {
            atomic::fence(Acquire);
            cache.clone().recycle(block);
        }
    }
}

/// Bytes of a block.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub(crate) block: &'a Arc<Block>,
    pub(crate) address: Address,
    pub(crate) bytes: usize,
}

impl<'a> Region<'a> {
    #[inline]
    pub(crate) fn access(self, write: bool) -> Access<'a> {
        Access::new(self.block, write).shared(self.block.is_pinned)
    }

    #[inline]
    pub(crate) fn raw_access(self, write: bool) -> RawAccess {
        RawAccess { address: self.address, bytes: self.bytes, write }
    }

    pub(crate) fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes);
        Self { address: self.address + offset, bytes, ..self }
    }

    /// Keeps replays out of a copy that takes several operations. Only a graph can reach a block
    /// that is borrowed, so others need no lock.
    pub(crate) fn lock_for_copy(self) -> Option<MutexGuard<'a, ()>> {
        (Arc::strong_count(self.block) > 1).then(|| self.block.history.turn.lock())
    }
}
