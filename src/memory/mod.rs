//! Buffers and their views, and the allocators behind them.
//!
//! Device memory comes from a stream-ordered pool of the driver, which defragments well but takes
//! about a microsecond a round trip. In front of it, each stream has a bounded cache of blocks. A
//! block keeps its access history from one owner to the next, so reuse is ordered like any other use.
#![allow(unsafe_code)]

mod allocator;
mod buffer;
mod pinned;

pub(crate) use allocator::Memory;
pub(crate) use allocator::cache::Cache;
pub(crate) use buffer::block::{Block, Origin, OwnedBlock, Region};
pub(crate) use buffer::matrix::Layout;
pub use buffer::matrix::{Matrix, MatrixMut};
pub use buffer::owned::DeviceBuffer;
pub use buffer::slice::{DeviceSlice, DeviceView, DeviceViewMut};
pub use pinned::buffer::{PinnedBuffer, PinnedReadGuard, PinnedWriteGuard};

use crate::backend::ALIGNMENT;
use crate::error::{Error, Result};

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
