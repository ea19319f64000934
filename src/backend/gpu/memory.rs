//! A GPU's memory: reserved addresses, pages and their mappings, fixed segments, and pinned memory.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fs::File;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::PrimaryContext;
use super::descriptor;
use super::vendor::cuda::attribute;
use super::vendor::driver::*;
use super::vendor::status::{TOO_MANY_PEERS, cu};
use crate::backend::{Address, Allocation, PageKind, Pages};
use crate::error::{Error, ErrorKind, Result};

pub(super) struct GpuMemory {
    context: Arc<PrimaryContext>,
    /// Whether pages can be marked so that a network card reaches them, by GPUDirect RDMA.
    has_rdma: bool,
    access: Mutex<Access>,
}

/// Each mapping has its own list of the devices that may use it: `cuCtxEnablePeerAccess` does not apply.
struct Access {
    devices: Vec<Ordinal>,
    /// The bytes of each mapping and what devices may do with it, by its address.
    mappings: BTreeMap<u64, (usize, i32)>,
}

fn location(device: Ordinal) -> Location {
    Location { kind: PAGES_ON_DEVICE, device }
}

impl GpuMemory {
    pub(super) fn new(context: Arc<PrimaryContext>) -> Arc<Self> {
        let access = Access { devices: vec![context.device], mappings: BTreeMap::new() };
        let has_rdma = context.features.virtual_memory
            && attribute(context.api, context.device, HAS_RDMA_PAGES).is_ok_and(|has| has != 0);
        Arc::new(Self { context, has_rdma, access: Mutex::new(access) })
    }

    fn properties(&self) -> PageProperties {
        let location = location(self.context.device);
        PageProperties {
            kind: PAGES_PINNED,
            location,
            is_rdma_capable: self.has_rdma.into(),
            ..PageProperties::default()
        }
    }

    pub(super) fn page_bytes(&self) -> Result<Option<usize>> {
        if !self.context.features.virtual_memory
            || attribute(self.context.api, self.context.device, HAS_VIRTUAL_MEMORY)? == 0
        {
            return Ok(None);
        }
        let mut bytes = 0;
        let properties = self.properties();
        // SAFETY: the pointers are to live values.
        self.context.call(|| unsafe {
            cu!(
                self.context.api,
                cuMemGetAllocationGranularity(
                    &raw mut bytes,
                    &raw const properties,
                    PAGES_SMALLEST
                )
            )
        })?;
        Ok(Some(bytes))
    }

    pub(super) fn free(&self) -> Result<u64> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the outputs are writable.
        self.context.call(|| unsafe {
            cu!(self.context.api, cuMemGetInfo_v2(&raw mut free, &raw mut total))
        })?;
        Ok(free as u64)
    }

    fn own(&self, address: u64, kind: Kind) -> Box<dyn Allocation> {
        Box::new(GpuAllocation { context: self.context.clone(), address, kind })
    }

    pub(super) fn alloc_segment(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        let mut address = 0;
        // SAFETY: `address` is writable.
        let alloc = || unsafe { cu!(self.context.api, cuMemAlloc_v2(&raw mut address, bytes)) };
        self.context.call(alloc)?;
        Ok(self.own(address, Kind::Segment))
    }

    pub(super) fn reserve(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        let mut address = 0;
        // SAFETY: `address` is writable. An alignment of 0 is that of a page.
        let reserve = || unsafe {
            cu!(self.context.api, cuMemAddressReserve(&raw mut address, bytes, 0, 0, 0))
        };
        self.context.call(reserve)?;
        Ok(self.own(address, Kind::Reservation(bytes)))
    }

    pub(super) fn alloc_pinned(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        let mut pointer = ptr::null_mut();
        let flags = HOST_ALLOC_PORTABLE | HOST_ALLOC_MAPPED;
        // SAFETY: `pointer` is writable.
        self.context.call(|| unsafe {
            cu!(self.context.api, cuMemHostAlloc(&raw mut pointer, bytes, flags))
        })?;
        Ok(self.own(pointer as u64, Kind::Pinned))
    }

    fn properties_of(&self, kind: PageKind) -> Result<PageProperties> {
        let ask = |which| attribute(self.context.api, self.context.device, which);
        match kind {
            PageKind::Device => Ok(self.properties()),
            PageKind::Exportable if ask(HAS_PAGE_DESCRIPTORS)? == 0 => {
                Err(Error::unsupported("this device cannot share memory by file descriptors"))
            }
            PageKind::Exportable => {
                Ok(PageProperties { shareable_as: PAGES_AS_DESCRIPTOR, ..self.properties() })
            }
            PageKind::Host => {
                let node = ask(NEAREST_HOST_NODE).map_err(|cause| {
                    Error::unsupported("the host's pages need a driver for CUDA 12.2")
                        .caused_by(cause)
                })?;
                // A system without NUMA gives −1, and takes 0.
                let location = Location { kind: PAGES_ON_HOST_NODE, device: (node as i32).max(0) };
                Ok(PageProperties { kind: PAGES_PINNED, location, ..PageProperties::default() })
            }
        }
    }

    pub(super) fn create_pages(
        self: &Arc<Self>,
        bytes: usize,
        kind: PageKind,
    ) -> Result<Box<dyn Pages>> {
        let mut handle = 0;
        let properties = self.properties_of(kind)?;
        // SAFETY: the pointers are to live values.
        self.context.call(|| unsafe {
            cu!(self.context.api, cuMemCreate(&raw mut handle, bytes, &raw const properties, 0))
        })?;
        let flags = PAGES_READ_WRITE;
        Ok(Box::new(GpuPages { memory: self.clone(), handle, bytes, flags }))
    }

    pub(super) fn import_pages(
        self: &Arc<Self>,
        descriptor: &File,
        bytes: usize,
    ) -> Result<Box<dyn Pages>> {
        let handle = descriptor::import(&self.context, descriptor)?;
        let flags = PAGES_READ;
        Ok(Box::new(GpuPages { memory: self.clone(), handle, bytes, flags }))
    }

    fn allow(&self, devices: &[Ordinal], flags: i32, address: u64, bytes: usize) -> Result<()> {
        let list: Vec<_> = devices
            .iter()
            .map(|&device| PageAccess { location: location(device), flags })
            .collect();
        // SAFETY: the list is as long as it is said to be.
        self.context.call(|| unsafe {
            cu!(self.context.api, cuMemSetAccess(address, bytes, list.as_ptr(), list.len()))
        })
    }

    pub(super) fn share_with(&self, peer: Ordinal) -> Result<bool> {
        let mut can_access = 0;
        let device = self.context.device;
        // SAFETY: `can_access` is writable.
        let ask = || unsafe {
            cu!(self.context.api, cuDeviceCanAccessPeer(&raw mut can_access, peer, device))
        };
        self.context.call(ask)?;
        if can_access == 0 {
            return Ok(false);
        }
        let mut access = self.access.lock();
        if access.devices.contains(&peer) {
            return Ok(true);
        }
        let allow = |(&at, &(bytes, flags))| self.allow(&[peer], flags, at, bytes);
        match access.mappings.iter().try_for_each(allow) {
            Err(error)
                if matches!(error.kind(), ErrorKind::Driver { code: TOO_MANY_PEERS, .. }) =>
            {
                return Ok(false);
            }
            allowed => allowed?,
        }
        access.devices.push(peer);
        Ok(true)
    }
}

enum Kind {
    Segment,
    Pinned,
    /// With its bytes.
    Reservation(usize),
}

struct GpuAllocation {
    context: Arc<PrimaryContext>,
    address: u64,
    kind: Kind,
}

impl Allocation for GpuAllocation {
    fn address(&self) -> Address {
        self.address as Address
    }
}

impl Drop for GpuAllocation {
    fn drop(&mut self) {
        let context = &self.context;
        let address = self.address;
        match self.kind {
            Kind::Segment => context.destroy_outside_captures(move |context| {
                // SAFETY: the memory is ours, and no work uses it any more.
                context.check(unsafe { cu!(context.api, cuMemFree_v2(address)) })
            }),
            Kind::Pinned => context.destroy_outside_captures(move |context| {
                // SAFETY: as above.
                context.check(unsafe { cu!(context.api, cuMemFreeHost(address as *mut c_void)) })
            }),
            Kind::Reservation(bytes) => {
                context.destroy(|| {
                    // SAFETY: the addresses are ours, and nothing is mapped there any more.
                    context.check(unsafe { cu!(context.api, cuMemAddressFree(address, bytes)) })
                });
            }
        }
    }
}

struct GpuPages {
    memory: Arc<GpuMemory>,
    handle: u64,
    bytes: usize,
    /// What devices may do with a new mapping.
    flags: i32,
}

impl Pages for GpuPages {
    fn map(&self, address: Address) -> Result<Box<dyn Send + Sync>> {
        let Self { memory, handle, bytes, flags } = self;
        let address = address as u64;
        // SAFETY: the driver refuses addresses that are not reserved, or are mapped already.
        memory.context.call(|| unsafe {
            cu!(memory.context.api, cuMemMap(address, *bytes, 0, *handle, 0))
        })?;
        let mapping = GpuMapping { memory: memory.clone(), address, bytes: *bytes };
        let mut access = memory.access.lock();
        // Pages on the host are not opened to the processor. That would take three times as long, and a
        // copy between them and other host memory would make its caller wait for the stream.
        memory.allow(&access.devices, *flags, address, *bytes)?;
        access.mappings.insert(address, (*bytes, *flags));
        Ok(Box::new(mapping))
    }

    fn freeze(&self, address: Address) -> Result<File> {
        let Self { memory, handle, bytes, .. } = self;
        let address = address as u64;
        let descriptor = descriptor::export(&memory.context, *handle)?;
        let mut access = memory.access.lock();
        memory.allow(&access.devices, PAGES_READ, address, *bytes)?;
        access.mappings.insert(address, (*bytes, PAGES_READ));
        Ok(descriptor)
    }
}

impl Drop for GpuPages {
    fn drop(&mut self) {
        let context = &self.memory.context;
        // SAFETY: the handle is ours.
        context.destroy(|| context.check(unsafe { cu!(context.api, cuMemRelease(self.handle)) }));
    }
}

struct GpuMapping {
    memory: Arc<GpuMemory>,
    address: u64,
    bytes: usize,
}

impl Drop for GpuMapping {
    fn drop(&mut self) {
        let context = &self.memory.context;
        self.memory.access.lock().mappings.remove(&self.address);
        context.destroy(|| {
            // SAFETY: this is one whole mapping of ours.
            context.check(unsafe { cu!(context.api, cuMemUnmap(self.address, self.bytes)) })
        });
    }
}
