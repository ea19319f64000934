//! An open GPU.

use std::any::Any;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cust::sys::{self, CUdevice_attribute, CUmemPool_attribute};

use super::blas::Blas;
use super::collective::{self, NcclCommunicator};
use super::compiler::Compiler;
use super::components::dotted;
use super::context::{Object, PrimaryContext};
use super::event::GpuEvent;
use super::handle::PlainHandle;
use super::kernels::OwnKernels;
use super::module::GpuModule;
use super::stream::GpuStream;
use super::vendor::cublas;
use super::vendor::cuda::{attribute, driver_version, ordinal};
use super::vendor::status::cu;
use crate::backend::{
    Address, Capabilities, Closure, Driver, Function, GemmCall, GemmNeeds, GroupId, Handle, Health,
    Library, Membership, MemoryInfo, Pinned, Properties, RawCommunicator, RawEvent, RawModule,
    RawStream,
};
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::process::life;

pub(super) struct GpuDriver {
    context: Arc<PrimaryContext>,
    capabilities: Capabilities,
    /// The driver's number for our priority 0. Its more urgent ones are lower.
    least_priority: i32,
    kernels: Arc<OwnKernels>,
    blas: Arc<Blas>,
}

impl GpuDriver {
    pub(super) fn open(
        properties: Properties,
        settings: &Settings,
        health: Arc<Health>,
    ) -> Result<Self> {
        let device = ordinal(properties.id)?;
        if attribute(device, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
            return Err(Error::unsupported(
                "this GPU or driver has no stream-ordered memory pools",
            ));
        }
        let context = PrimaryContext::retain(device, health)?;
        let (mut least_priority, mut greatest) = (0, 0);
        // SAFETY: the outputs are writable.
        context.call(|| unsafe {
            cu!(cuCtxGetStreamPriorityRange(&raw mut least_priority, &raw mut greatest))
        })?;
        let ((major, minor), cublas) = (driver_version()?, dotted(cublas::version()));
        let compiler = Compiler::new(properties.compute_capability, settings.kernel_cache.clone());
        let kernels = Arc::new(OwnKernels::new(context.clone(), compiler));
        let blas = Blas::new(context.clone(), kernels.clone(), &properties, settings);
        let capabilities = Capabilities {
            versions: format!("driver for CUDA {major}.{minor}, cuBLAS {cublas}"),
            highest_priority: least_priority.abs_diff(greatest),
            workspace_bytes: blas.workspace_bytes,
        };
        Ok(Self { context, capabilities, least_priority, kernels, blas })
    }

    fn pool_attribute(&self, which: CUmemPool_attribute) -> Result<u64> {
        let mut value = 0u64;
        // SAFETY: the attributes that we ask for are 64 bits wide.
        self.context.call(|| unsafe {
            cu!(cuMemPoolGetAttribute(self.context.pool(), which, (&raw mut value).cast()))
        })?;
        Ok(value)
    }
}

impl Driver for GpuDriver {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn enter(&self) -> Result<Box<dyn Any>> {
        Ok(Box::new(self.context.enter()?))
    }

    fn synchronize_device(&self) {
        // SAFETY: it takes no arguments.
        _ = self.context.call(|| unsafe { cu!(cuCtxSynchronize()) });
    }

    fn create_stream(&self, priority: u32) -> Result<Arc<dyn RawStream>> {
        Ok(Arc::new(GpuStream::create(&self.kernels, self.least_priority - priority as i32)?))
    }

    unsafe fn borrow_raw_stream(&self, raw: *mut c_void) -> Result<Arc<dyn RawStream>> {
        // SAFETY: the caller vouches for the stream.
        Ok(Arc::new(unsafe { GpuStream::borrow(&self.kernels, raw.cast()) }?))
    }

    fn create_event(&self, timed: bool) -> Result<Box<dyn RawEvent>> {
        Ok(Box::new(GpuEvent::create(&self.context, timed)?))
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the outputs are writable.
        self.context.call(|| unsafe { cu!(cuMemGetInfo_v2(&raw mut free, &raw mut total)) })?;
        Ok(MemoryInfo {
            free: free as u64,
            reserved: self
                .pool_attribute(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
            peak_reserved: self
                .pool_attribute(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
        })
    }

    fn trim(&self) -> Result<()> {
        // SAFETY: the pool is ours.
        self.context.call(|| unsafe { cu!(cuMemPoolTrimTo(self.context.pool(), 0)) })
    }

    fn alloc_pinned(&self, bytes: usize) -> Result<Box<dyn Pinned>> {
        let (mut pointer, flags) =
            (ptr::null_mut(), sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: `pointer` is writable.
        self.context.call(|| unsafe { cu!(cuMemHostAlloc(&raw mut pointer, bytes, flags)) })?;
        Ok(Box::new(GpuPinned { context: self.context.clone(), pointer: Object(pointer) }))
    }

    fn share_with(&self, peer: u32) -> Result<bool> {
        let (peer, mut can_access) = (ordinal(peer)?, 0);
        let access = sys::CUmemAccessDesc {
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: peer,
            },
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the pointers are to live values. A pool's memory is shared by its own access list,
        // not by `cuCtxEnablePeerAccess`.
        unsafe {
            self.context.call(|| {
                cu!(cuDeviceCanAccessPeer(&raw mut can_access, peer, self.context.device))
            })?;
            if can_access != 0 {
                self.context
                    .call(|| cu!(cuMemPoolSetAccess(self.context.pool(), &raw const access, 1)))?;
            }
        }
        Ok(can_access != 0)
    }

    fn create_handle(&self, library: Library) -> Result<Box<dyn Handle>> {
        let handle = match library {
            Library::Cublas => self.blas.create_handle()?,
            _ => Box::new(PlainHandle::create(&self.context, library)?),
        };
        life::watch_exit(&format!("a {library} handle"));
        Ok(handle)
    }

    fn prepare_gemm(&self, call: &GemmCall) -> Result<GemmNeeds> {
        self.blas.prepare(call)
    }

    fn compile(&self, source: &str, options: &[&str]) -> Result<Vec<u8>> {
        self.kernels.compiler.compile(source, options)
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<Box<dyn RawModule>> {
        // SAFETY: the caller vouches for the image.
        Ok(Box::new(unsafe { GpuModule::load(&self.context, image) }?))
    }

    fn load_closure(&self, _name: &str, _body: Closure) -> Result<Box<dyn Function>> {
        Err(Error::unsupported("a closure runs only on the host backend"))
    }

    fn new_group_id(&self) -> Result<GroupId> {
        collective::new_id(&self.context)
    }

    fn join(&self, member: &Membership) -> Result<Option<Box<dyn RawCommunicator>>> {
        Ok(NcclCommunicator::join(&self.context, member)?.map(|link| Box::new(link) as _))
    }
}

struct GpuPinned {
    context: Arc<PrimaryContext>,
    pointer: Object<c_void>,
}

impl Pinned for GpuPinned {
    fn address(&self) -> Address {
        self.pointer.0 as Address
    }
}

impl Drop for GpuPinned {
    fn drop(&mut self) {
        let pointer = self.pointer;
        self.context.destroy_outside_captures(move |context| {
            // SAFETY: the memory is ours, and no work uses it any more.
            context.check(unsafe { cu!(cuMemFreeHost(pointer.get())) })
        });
    }
}
