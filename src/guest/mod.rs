//! Serves a framework that queues its own work on its own streams: with memory, and with products.
//!
//! This is what the bindings build on. It is not part of the library's promise to its users.
//!
//! We do not see the framework's work, so all that a stream has been given when a block is freed counts
//! as the block's last use: see `streams.rs`. What is allocated in a capture belongs to the graph: see `pools.rs`.
#![allow(unsafe_code)]

mod capture_mode;
mod pools;
mod product;
mod streams;
mod visit;

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::sync::OnceLock;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::capture_mode::CaptureMode;
pub use self::pools::PoolId;
pub use self::product::{BlasMatrix, BlasProduct};
use self::visit::{Allocation, Visit};
use crate::backend::{self, Address, Foreign};
use crate::device::{Device, Stats};
use crate::error::{Error, Result};
use crate::manager::GpuDeviceManager;
use crate::process::entry::{Disposed, api};

/// One of the framework's streams.
#[derive(Clone, Copy, Debug)]
pub struct ForeignStream {
    /// The id of its device.
    pub device: u32,
    /// A `CUstream`.
    pub raw: *mut c_void,
    /// Whether it outlives the [`Guest`], and can be queried at any time without breaking a capture. Its
    /// frees then need no event each.
    pub is_permanent: bool,
}

/// A manager's devices, as a framework uses them. Every call may be made during the framework's captures.
pub struct Guest<'a> {
    manager: &'a GpuDeviceManager,
    foreign: &'static dyn Foreign,
    /// By device id.
    visits: Disposed<Box<[OnceLock<Visit>]>>,
    opening: Mutex<()>,
    /// Each with its device. They lie apart from the visits, so that a free never waits for another
    /// device. Nothing tells when the work on those that are not freed will end, so they are never dropped.
    allocations: ManuallyDrop<Mutex<FxHashMap<Address, (u32, Allocation)>>>,
}

impl<'a> Guest<'a> {
    /// This opens no device.
    #[track_caller]
    pub fn new(manager: &'a GpuDeviceManager) -> Result<Self> {
        let foreign = backend::foreign(manager.backend()?)?;
        let visits = (0..manager.device_count()?).map(|_| OnceLock::new()).collect();
        let (opening, allocations) = Default::default();
        Ok(Self { manager, foreign, visits: Disposed::new(visits), opening, allocations })
    }

    #[track_caller]
    fn visit<R>(
        &self,
        call: &'static str,
        device: u32,
        body: impl FnOnce(&Visit) -> Result<R>,
    ) -> Result<R> {
        self.visit_unrelaxed(call, device, |visit, mode| {
            mode.relax();
            body(visit)
        })
    }

    /// Like [`visit`](Self::visit), for a body that relaxes the mode itself.
    #[track_caller]
    fn visit_unrelaxed<R>(
        &self,
        call: &'static str,
        device: u32,
        body: impl FnOnce(&Visit, &CaptureMode) -> Result<R>,
    ) -> Result<R> {
        api(call, || {
            let mode = CaptureMode::new(self.foreign);
            let known = self.visits.get(device as usize).and_then(OnceLock::get);
            body(known.map_or_else(|| self.open(device, &mode), Ok)?, &mode)
        })
    }

    fn visits(&self) -> impl Iterator<Item = (u32, &Visit)> {
        (0..).zip(self.visits.iter()).filter_map(|(device, visit)| Some((device, visit.get()?)))
    }

    #[cold]
    fn open(&self, device: u32, mode: &CaptureMode) -> Result<&Visit> {
        mode.relax();
        let _alone = self.opening.lock();
        let visit = Visit::new(self.manager.device(device)?.core(), self.foreign)?;
        // The framework's own enabling of peer access does not reach mapped pages.
        for (peer, other) in self.visits().filter(|&(peer, _)| peer != device) {
            visit.core.memory.allocator.share_with(peer)?;
            other.core.memory.allocator.share_with(device)?;
        }
        Ok(self.visits[device as usize].get_or_init(|| visit))
    }

    /// Memory for work on `stream`, aligned to 256 bytes.
    ///
    /// # Safety
    /// The stream is alive until the memory is freed. Other streams use the memory only if they are
    /// [recorded](Self::record_stream), or if `stream` waits for them before the free.
    #[track_caller]
    pub unsafe fn alloc(&self, stream: ForeignStream, bytes: usize) -> Result<*mut c_void> {
        let place = Location::caller();
        self.visit_unrelaxed("alloc", stream.device, |visit, mode| {
            // SAFETY: the caller vouches for the stream.
            let (address, allocation) = unsafe { visit.alloc(stream, bytes, place, mode) }?;
            self.allocations.lock().insert(address, (stream.device, allocation));
            Ok(address as *mut c_void)
        })
    }

    /// Makes the memory's reuse wait for all that `stream` has been given by the time of the free.
    /// Memory that is not from [`alloc`](Self::alloc) on the stream's device is left alone.
    ///
    /// # Safety
    /// The stream is alive until the memory is freed.
    #[track_caller]
    pub unsafe fn record_stream(&self, pointer: *mut c_void, stream: ForeignStream) -> Result<()> {
        self.visit_unrelaxed("record_stream", stream.device, |visit, mode| {
            // SAFETY: the caller vouches for the stream.
            let found = unsafe { visit.find(stream, mode) }?;
            if let Some((device, allocation)) = self.allocations.lock().get_mut(&pointer.addr())
                && *device == stream.device
            {
                allocation.record(stream.raw.addr(), found);
            }
            Ok(())
        })
    }

    /// The device that `pointer` is from, if [`alloc`](Self::alloc) has given it and it is not freed.
    pub fn device_of(&self, pointer: *mut c_void) -> Option<u32> {
        self.allocations.lock().get(&pointer.addr()).map(|&(device, _)| device)
    }

    /// This waits for no stream. After an error the memory is never reused.
    #[track_caller]
    pub fn free(&self, pointer: *mut c_void) -> Result<()> {
        api("free", || {
            let address = pointer.addr();
            let (device, allocation) =
                self.allocations.lock().remove(&address).ok_or_else(|| {
                    Error::invalid(format!("{address:#x} is not the start of an allocation"))
                })?;
            let visit = self.visits[device as usize].get().expect("its device has been opened");
            visit.free((address, allocation), &CaptureMode::new(self.foreign))
        })
    }

    /// Makes the device's next capture share the memory of `pool`, whose graphs never run at the same time.
    #[track_caller]
    pub fn begin_pool(&self, device: u32, pool: PoolId) -> Result<()> {
        self.visit("begin_pool", device, |visit| visit.with_pools(|pools| pools.begin(pool)))
    }

    /// That capture has ended.
    #[track_caller]
    pub fn end_pool(&self, device: u32, pool: PoolId) -> Result<()> {
        self.visit("end_pool", device, |visit| visit.with_pools(|pools| pools.end(pool)))
    }

    /// Its graph is gone.
    #[track_caller]
    pub fn release_pool(&self, device: u32, pool: PoolId) -> Result<()> {
        self.visit("release_pool", device, |visit| visit.with_pools(|pools| pools.release(pool)))
    }

    /// Like [`Device::trim`], for the devices in use, with the memory of graphs that are gone.
    #[track_caller]
    pub fn trim(&self) -> Result<()> {
        self.visits().try_for_each(|(device, _)| self.visit("trim", device, Visit::trim))
    }

    /// Waits for all work on the device, the framework's too. This breaks a capture in progress.
    #[track_caller]
    pub fn synchronize(&self, device: u32) -> Result<()> {
        self.visit("synchronize", device, |visit| {
            visit.core.context.driver.synchronize_device();
            visit.core.context.health.check()
        })
    }

    /// The bytes in use and the bytes reserved, each with its peak. This does not ask the driver.
    #[track_caller]
    pub fn usage(&self, device: u32) -> Result<[(u64, u64); 2]> {
        self.visit("usage", device, |visit| {
            let allocator = &visit.core.memory.allocator;
            let (now, peaks) = (allocator.usage(), allocator.peaks());
            Ok([(now.in_use, peaks.in_use.max(now.in_use)), (now.reserved, peaks.reserved)])
        })
    }

    /// Like [`Device::stats`].
    #[track_caller]
    pub fn stats(&self, device: u32) -> Result<Stats> {
        self.visit("stats", device, |visit| Device::new(visit.core.clone()).stats())
    }
}

impl fmt::Debug for Guest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Guest of {:?}", self.manager)
    }
}
