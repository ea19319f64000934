//! A buffer whose contents move between the device and the host, at one address.
//!
//! # Note [Remapping]
//!
//! Streams do not order a change of pages. So the host first waits for all uses of the buffer. No new one can
//! come meanwhile: the buffer is borrowed mutably, and replays are kept out by the lock that long copies take.
//!
//! The buffer has twice the addresses that it shows. Its pages on the host are always mapped in the second half,
//! and in the first too while it is offloaded. Each move is a copy between the halves, and an ordinary
//! operation. An offload copies and then remaps. A prefetch remaps and then only queues its copy, for which
//! later uses wait like for any other write.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;
use bytesize::ByteSize;
use parking_lot::{Mutex, RwLock};

use super::allocator::{Chunk, Purpose, Spare, Tier};
use super::buffer::{Block, DeviceBuffer, DeviceSlice, OwnedBlock};
use super::{Memory, byte_len};
use crate::backend::{Copy3d, Route};
use crate::context::{Context, Point, Role, Timeline};
use crate::error::{Error, Result};
use crate::order::{self, EventTiming, Mode, Operation, Target};
use crate::process::entry::{Disposed, api};

/// What the offloads and prefetches of a device share.
#[derive(Default)]
pub(crate) struct Moves {
    /// How many sleeps have begun. It is held shared during a move.
    sleeps: RwLock<u64>,
    /// One for all prefetches, so that they end in their order. Its work never has to wait.
    stream: Mutex<Option<Arc<Timeline>>>,
}

impl Moves {
    /// Waits for the moves in progress, and runs `fall_asleep` before another can begin.
    pub(crate) fn pause(&self, fall_asleep: impl FnOnce()) {
        let mut sleeps = self.sleeps.write();
        *sleeps += 1;
        fall_asleep();
    }

    fn stream(&self, context: &Arc<Context>) -> Result<Arc<Timeline>> {
        Ok(match &mut *self.stream.lock() {
            Some(timeline) => timeline.clone(),
            none => none.insert(context.open_stream(0, Role::Prefetch)?).clone(),
        })
    }
}

/// Device memory that can give its pages back and keep its contents on the host, from
/// [`Device::alloc_offloadable`](crate::Device::alloc_offloadable). It derefs to a [`DeviceSlice`].
///
/// Its address never changes, so graphs stay valid. While it is offloaded it can still be read and written,
/// at the speed of the link to the host.
///
/// ```
/// # use gpu_device_manager::{Config, GpuDeviceManager};
/// # let gpu = GpuDeviceManager::new(Config::default());
/// # let device = gpu.device(0)?;
/// # let stream = device.default_stream()?;
/// # if cfg!(target_os = "linux") {
/// let mut weights = device.alloc_offloadable::<f32>(2)?;
/// stream.upload_into(&mut weights, &[1.5, 2.5])?;
/// weights.offload()?;
/// assert_eq!(device.stats()?.in_use, 0);
/// weights.prefetch()?;
/// assert_eq!(*stream.download(&weights)?.wait()?, [1.5, 2.5]); // waits for the prefetch
/// # }
/// # Ok::<(), gpu_device_manager::Error>(())
/// ```
pub struct OffloadableBuffer<T> {
    /// Its pages on the host, from the first offload on. They go before the buffer, which so frees them.
    host: Option<Disposed<Arc<Chunk>>>,
    buffer: DeviceBuffer<T>,
    is_offloaded: bool,
    prefetched: Disposed<Option<Prefetched>>,
}

/// The host's pages have the contents that the buffer had at `end`.
struct Prefetched {
    end: Point,
    /// A sleep can discard contents, and no history shows that.
    sleeps: u64,
    /// Where its offload leaves the pages.
    spare: Arc<Spare>,
}

impl<T: Pod> OffloadableBuffer<T> {
    pub(crate) fn new(
        memory: &Arc<Memory>,
        len: usize,
        place: &'static Location<'static>,
    ) -> Result<Self> {
        let allocator = &memory.allocator;
        allocator.require_pages("offload")?;
        let bytes = byte_len::<T>(len)?;
        let pages = allocator.sizes.whole_pages(bytes);
        let block = Block::over(memory, device_pages(memory, pages)?, 2 * pages, place)?;
        block.resource.add_unwritten(block.address..block.address + bytes);
        Ok(Self {
            host: None,
            buffer: DeviceBuffer::new(OwnedBlock::new(Arc::new(block)), len),
            is_offloaded: false,
            prefetched: Disposed::new(None),
        })
    }

    /// Whether its contents lie on the host. After [`prefetch`](Self::prefetch) they do not.
    pub fn is_offloaded(&self) -> bool {
        self.is_offloaded
    }

    /// Waits for the work that is queued on the buffer, copies its contents to the host, and gives its
    /// pages on the device back. The copy is left out if nothing has written it since its last prefetch.
    ///
    /// While other buffers are prefetched, the device caches the pages of the last offload for the next prefetch.
    /// A [trim](crate::Device::trim) gives those back too.
    ///
    /// The first call makes the pages on the host, which is slow. The buffer keeps them until it is dropped.
    /// This does nothing if it is offloaded already, and is an error on a thread that is capturing. After a
    /// failure it is still on the device.
    #[track_caller]
    pub fn offload(&mut self) -> Result<()> {
        api("offload", || {
            if !self.must_move(true)? {
                return Ok(());
            }
            let host = self.host_pages()?;
            let block = self.block();
            let Memory { context, allocator, moves, .. } = &*block.memory;
            let sleeps = moves.sleeps.read();
            context.check_awake()?;
            let replays = block.resource.lock_for_copy(true);
            let is_unchanged = self.prefetched.as_ref().is_some_and(|prefetched| {
                prefetched.sleeps == *sleeps && block.history().is_last_write(&prefetched.end)
            });
            if !is_unchanged {
                context.with_private_stream(|timeline| self.copy(timeline, Route::Down)?.wait())?;
            }
            block.history().wait(true)?;
            let spare = self.prefetched.as_ref().map(|prefetched| &*prefetched.spare);
            allocator.replace(block.address, host, spare)?;
            drop((replays, sleeps));
            *self.prefetched = None;
            self.is_offloaded = true;
            self.block().memory.allocator.trace();
            Ok(())
        })
    }

    /// Waits for the work that is queued on the buffer, gives it pages on the device, and queues the copy
    /// of its contents. That runs beside the device's other work, and later uses of the buffer wait for it.
    ///
    /// This does nothing unless it is offloaded, and is an error on a thread that is capturing. After a
    /// failure, as for lack of memory, it is still offloaded.
    #[track_caller]
    pub fn prefetch(&mut self) -> Result<()> {
        api("prefetch", || {
            if !self.must_move(false)? {
                return Ok(());
            }
            let host = self.host_pages()?;
            let block = self.block();
            let Memory { context, allocator, moves, .. } = &*block.memory;
            let timeline = moves.stream(context)?;
            let pages = device_pages(&block.memory, self.half())?;
            let sleeps = moves.sleeps.read();
            context.check_awake()?;
            let replays = block.resource.lock_for_copy(true);
            block.history().wait(true)?;
            allocator.replace(block.address, pages, None)?;
            let end = self.copy(&timeline, Route::Up).inspect_err(|_| {
                // The contents are still on the host. A lost device may have queued the copy.
                if !context.health.is_lost()
                    && let Err(error) = allocator.replace(block.address, host, None)
                {
                    context.give_up("undo a prefetch", &error);
                }
            });
            allocator.trace();
            let prefetched = Prefetched { end: end?, sleeps: *sleeps, spare: allocator.spare() };
            drop((replays, sleeps));
            *self.prefetched = Some(prefetched);
            self.is_offloaded = false;
            Ok(())
        })
    }

    fn block(&self) -> &Arc<Block> {
        self.buffer.region().block
    }

    /// The bytes of each half of its addresses.
    fn half(&self) -> usize {
        self.block().bytes / 2
    }

    fn must_move(&self, to_host: bool) -> Result<bool> {
        self.block().memory.context.check_awake()?;
        if order::is_capturing_here() {
            return Err(Error::capture(
                "it cannot hold a change of pages: offload and prefetch between replays",
            ));
        }
        Ok(self.is_offloaded != to_host)
    }

    fn host_pages(&mut self) -> Result<Arc<Chunk>> {
        if let Some(host) = &self.host {
            return Ok(Arc::clone(host));
        }
        let block = self.block();
        let allocator = &block.memory.allocator;
        let host = allocator.create(self.half(), Purpose::Offloaded)?;
        allocator.map(block.address + self.half(), host.clone())?;
        self.host = Some(Disposed::new(host.clone()));
        Ok(host)
    }

    /// Queues the copy to or from the second half, and gives its end.
    fn copy(&self, timeline: &Arc<Timeline>, route: Route) -> Result<Point> {
        let region = self.buffer.region();
        let host = region.address + self.half();
        // Both count as writes, as the buffer's history stands for both halves.
        let (verb, mode, dst, src) = match route {
            Route::Up => ("prefetch", Mode::Write, region.address, host),
            _ => ("offload", Mode::ReadWrite, host, region.address),
        };
        let size = ByteSize(region.bytes as u64);
        let name = format_args!("{verb} of {size}");
        let operation = Operation::named(&name).recorded(EventTiming::Now);
        let target = Target::internal(timeline);
        let (count, ()) =
            target.submit(operation, &[region.access(mode)], |raw| match region.bytes {
                0 => Ok(()),
                // SAFETY: both halves have pages, and only these copies use the second.
                bytes => unsafe { raw.copy(Copy3d::contiguous(dst, src, bytes, Route::OnDevices)) },
            })?;
        target.count_copy(route, region.bytes as u64);
        Ok(timeline.point(count))
    }
}

/// One chunk for the whole buffer, as the driver's cost is by the chunk.
fn device_pages(memory: &Memory, bytes: usize) -> Result<Arc<Chunk>> {
    let allocator = &memory.allocator;
    allocator.or_out_of_memory(bytes, || allocator.create(bytes, Purpose::Dedicated(Tier::Device)))
}

impl<T> Deref for OffloadableBuffer<T> {
    type Target = DeviceSlice<T>;

    fn deref(&self) -> &DeviceSlice<T> {
        &self.buffer
    }
}

impl<T> DerefMut for OffloadableBuffer<T> {
    fn deref_mut(&mut self) -> &mut DeviceSlice<T> {
        &mut self.buffer
    }
}

impl<T: Pod> fmt::Debug for OffloadableBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{}", self.buffer, if self.is_offloaded { ", offloaded" } else { "" })
    }
}
