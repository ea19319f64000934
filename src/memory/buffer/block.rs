//! A piece of memory with its history, and who owns it.

use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::panic::Location;
use std::sync::Arc;

use crate::backend::{Address, RawAccess};
use crate::memory::Memory;
use crate::order::{Access, History, Mode, Owner, Resource};
use crate::process::deferred::Blocking;
use crate::trace::Tag;

/// It has at most one [`OwnedBlock`]. Graphs and its own parts may keep it alive beyond that.
pub(crate) struct Block {
    pub(crate) resource: Resource,
    pub(crate) memory: Arc<Memory>,
    pub(crate) address: Address,
    pub(crate) bytes: usize,
    /// Host memory, which every device of the manager can reach.
    pub(crate) is_pinned: bool,
    /// `None` once the memory has been taken back.
    pub(in crate::memory) origin: Option<Arc<dyn Origin>>,
}

/// Where a block's memory is from, and goes back to.
pub(crate) trait Origin: Send + Sync {
    /// The block's owner has let go of it, so it may be given to another.
    fn recycle(&self, _block: Arc<Block>) {}

    /// Nothing refers to the block any more, but work on it may be pending.
    fn free(&self, block: &Block);

    /// Whether [`free`](Self::free) can wait for that work.
    fn blocking(&self) -> Blocking {
        Blocking::Never
    }

    /// Whether a block's own parts can take this origin too.
    fn is_part(&self) -> bool {
        false
    }
}

impl Block {
    /// A block that has not been used.
    pub(in crate::memory) fn unused(
        memory: &Arc<Memory>,
        bytes: Range<Address>,
        is_pinned: bool,
        origin: Arc<dyn Origin>,
        place: Option<&'static Location<'static>>,
    ) -> Arc<Self> {
        let (address, bytes) = (bytes.start, bytes.len());
        let tag = place.map(|place| Arc::new(Tag::new(bytes, place)));
        let resource = Resource::new(memory.context.clone(), tag, History::default());
        Arc::new(Self {
            resource,
            memory: memory.clone(),
            address,
            bytes,
            is_pinned,
            origin: Some(origin),
        })
    }

    /// Some of this block's bytes, which are ordered on their own from here on.
    pub(in crate::memory) fn part(
        &self,
        bytes: Range<usize>,
        tag: Option<Arc<Tag>>,
        origin: Arc<dyn Origin>,
    ) -> Arc<Self> {
        Arc::new(Self {
            resource: Resource::new(self.memory.context.clone(), tag, self.history().fork()),
            memory: self.memory.clone(),
            address: self.address + bytes.start,
            bytes: bytes.len(),
            is_pinned: self.is_pinned,
            origin: Some(origin),
        })
    }

    #[inline]
    pub(crate) fn history(&self) -> &History {
        &self.resource.history
    }

    pub(super) fn blocking(&self) -> Blocking {
        self.origin.as_ref().map_or(Blocking::Never, |origin| origin.blocking())
    }

    pub(crate) fn region(self: &Arc<Self>, bytes: usize) -> Region<'_> {
        Region { block: self, address: self.address, bytes }
    }
}

impl Owner for Block {
    #[inline]
    fn resource(&self) -> &Resource {
        &self.resource
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(origin) = &self.origin {
            origin.free(self);
        }
    }
}

/// The one owner of a block. Dropping it offers the block for reuse.
pub(crate) struct OwnedBlock(ManuallyDrop<Arc<Block>>);

impl OwnedBlock {
    #[inline]
    pub(crate) fn new(block: Arc<Block>) -> Self {
        Self(ManuallyDrop::new(block))
    }

    #[inline]
    pub(in crate::memory) fn into_shared(self) -> Arc<Block> {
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
        if let Some(origin) = block.origin.clone() {
            origin.recycle(block);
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
    pub(crate) fn access(self, mode: Mode) -> Access<'a> {
        Access::new(self.block, mode, self.address..self.address + self.bytes)
            .shared(self.block.is_pinned)
    }

    #[inline]
    pub(crate) fn raw_access(self, write: bool) -> RawAccess {
        RawAccess { address: self.address, bytes: self.bytes, write }
    }

    pub(crate) fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes);
        Self { address: self.address + offset, bytes, ..self }
    }
}
