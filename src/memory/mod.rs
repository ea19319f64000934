//! Buffers and their views, and the allocators behind them.
#![allow(unsafe_code)]

mod allocator;
mod buffer;
mod capture;
mod free_ranges;
mod growable;
mod offload;
mod peer_copies;
mod pinned;
#[cfg(target_os = "linux")]
mod shared;
mod sorted;

use std::sync::Arc;

use self::allocator::Allocator;
pub(crate) use self::allocator::{Cache, Usage};
pub(crate) use self::buffer::{Batches, Block, Extent, Layout, OwnedBlock, Region};
pub use self::buffer::{
    BufferSet, Buffers, BuffersMut, DeviceBuffer, DeviceSlice, DeviceView, DeviceViewMut, Matrix,
    MatrixMut,
};
pub(crate) use self::capture::{CaptureHeap, CapturePool, Lifetime};
pub use self::growable::GrowableBuffer;
use self::offload::Moves;
pub use self::offload::OffloadableBuffer;
use self::peer_copies::PeerCopies;
use self::pinned::PinnedPool;
pub use self::pinned::{PinnedBuffer, PinnedReadGuard, PinnedWriteGuard};
#[cfg(target_os = "linux")]
pub use self::shared::{ShareableBuffer, SharedBuffer};
use crate::backend::ALIGNMENT;
use crate::context::Context;
use crate::error::{Error, Result};

/// A device's two kinds of memory. Every block holds it.
pub(crate) struct Memory {
    pub(crate) context: Arc<Context>,
    pub(crate) allocator: Allocator,
    pub(crate) pinned: PinnedPool,
    pub(crate) peer_copies: PeerCopies,
    pub(crate) moves: Moves,
}

impl Memory {
    pub(crate) fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        let allocator = Allocator::new(context.clone())?;
        let pinned = PinnedPool::new(context.clone());
        Ok(Arc::new(Self {
            context,
            allocator,
            pinned,
            peer_copies: PeerCopies::default(),
            moves: Moves::default(),
        }))
    }

    /// Returns all memory that nothing uses to the system.
    pub(crate) fn trim(&self) -> Result<()> {
        self.allocator.trim().and(self.pinned.trim())
    }
}

/// The bytes of `len` elements in a new allocation.
#[inline]
pub(crate) fn byte_len<T>(len: usize) -> Result<usize> {
    if align_of::<T>() > ALIGNMENT {
        return Err(Error::unsupported(format!("elements aligned to more than {ALIGNMENT} bytes")));
    }
    len.checked_mul(size_of::<T>())
        .filter(|&bytes| bytes <= isize::MAX as usize)
        .ok_or_else(|| Error::overflow(format!("{len} elements of {} bytes", size_of::<T>())))
}
