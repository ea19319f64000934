//! The owner of device memory.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;

use crate::error::{Error, Rejected, Result};
use crate::memory::buffer::block::{Block, Origin, OwnedBlock};
use crate::memory::buffer::slice::{DeviceSlice, Span};
use crate::process::entry::{self, api, named};
use crate::trace::Tag;

/// Device memory for elements of `T`, from [`Stream::alloc`](crate::Stream::alloc). It derefs to
/// [`DeviceSlice`].
///
/// Any stream of its device may use it. It may be dropped at any time: the memory is reused only
/// after the work that was queued on it.
///
/// ```
/// # use gpu_device_manager::{Config, GpuDeviceManager};
/// # let gpu = GpuDeviceManager::new(Config::default());
/// # let stream = gpu.device(0)?.default_stream()?;
/// let mut pages = stream.alloc_zeroed::<u16>(6)?.into_chunks(2)?;
/// let other = stream.device().create_stream()?;
/// stream.fill(&mut pages[0], 1)?;
/// other.fill(&mut pages[1], 2)?; // does not wait for the first fill
/// assert_eq!(*stream.download(&pages[1])?.wait()?, [2, 2]);
/// # Ok::<(), gpu_device_manager::Error>(())
/// ```
pub struct DeviceBuffer<T> {
    /// Its reference to the block is counted.
    span: Span,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// `block` has room for `len` elements, and is aligned for them.
    #[inline]
    pub(crate) fn new(block: OwnedBlock, len: usize) -> Self {
        debug_assert!(len * size_of::<T>() <= block.bytes);
        let span =
            Span { address: block.address, block: ManuallyDrop::new(block.into_shared()), len };
        Self { span, element: PhantomData }
    }

    fn into_block(self) -> OwnedBlock {
        // SAFETY: `self` is not dropped, so the block is taken once.
        OwnedBlock::new(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).span.block) })
    }

    /// The same memory as elements of `U`, under the rules of [`cast`](DeviceSlice::cast).
    #[track_caller]
    pub fn into_cast<U: Pod>(self) -> Result<DeviceBuffer<U>, Rejected<Self>> {
        match named("into_cast", || self.len_as::<U>()) {
            Ok(len) => Ok(DeviceBuffer::new(self.into_block(), len)),
            Err(error) => Err(Rejected { error, value: self }),
        }
    }

    /// Cuts the buffer into parts of `len` elements, of which the last may be shorter. Each is
    /// ordered on its own, so streams can work on different parts at the same time. The memory is
    /// freed with the last part.
    ///
    /// This fails while a [`Graph`](crate::Graph) holds the buffer.
    #[track_caller]
    pub fn into_chunks(self, len: usize) -> Result<Vec<Self>, Rejected<Self>> {
        let place = Location::caller();
        api("into_chunks", || self.chunks(len, place))
            .map_err(|error| Rejected { error, value: self })
    }

    fn chunks(&self, len: usize, place: &'static Location<'static>) -> Result<Vec<Self>> {
        let parent: &Arc<Block> = &self.span.block;
        if len == 0 {
            return Err(Error::invalid("a chunk needs at least one element"));
        } else if Arc::strong_count(parent) > 1 {
            return Err(Error::in_use("a graph holds this buffer: drop it first"));
        }
        let (mut chunks, count) = (Vec::new(), self.len().div_ceil(len));
        chunks
            .try_reserve_exact(count)
            .map_err(|cause| Error::exhausted(format!("{count} chunks: {cause}")))?;
        chunks.extend((0..self.len()).step_by(len).map(|start| {
            let len = len.min(self.len() - start);
            let bytes = len * size_of::<T>();
            let block = Block {
                history: parent.history.fork(Arc::new(Tag::new(bytes, place))),
                memory: parent.memory.clone(),
                address: parent.address + start * size_of::<T>(),
                bytes,
                is_pinned: parent.is_pinned,
                origin: Origin::Chunk(parent.clone()),
            };
            Self::new(OwnedBlock::new(Arc::new(block)), len)
        }));
        Ok(chunks)
    }
}

impl<T> Deref for DeviceBuffer<T> {
    type Target = DeviceSlice<T>;

    #[inline]
    fn deref(&self) -> &DeviceSlice<T> {
        self.span.as_slice()
    }
}

impl<T> DerefMut for DeviceBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut DeviceSlice<T> {
        self.span.as_mut_slice()
    }
}

impl<T> Drop for DeviceBuffer<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the block is taken once, here.
        entry::dispose(OwnedBlock::new(unsafe { ManuallyDrop::take(&mut self.span.block) }));
    }
}

impl<T: Pod> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
