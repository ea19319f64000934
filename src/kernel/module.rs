//! Loading the user's kernels.

use std::fmt;
use std::sync::Arc;

use crate::backend::{self, Function, FunctionLimits, HostCall};
use crate::context::Context;
use crate::device::Device;
use crate::error::Result;
use crate::memory::Memory;
use crate::process::entry::{Disposed, api};
use crate::trace::Quoted;

/// Kernels loaded on a GPU. It is unloaded when it, its [`Kernel`]s and the graphs that launch them
/// are dropped, and that last drop waits for the device's streams.
#[derive(Clone)]
pub struct Module(Disposed<Arc<Loaded>>);

struct Loaded {
    module: Box<dyn backend::RawModule>,
    memory: Arc<Memory>,
}

impl Drop for Loaded {
    /// Launches do not note their module, which keeps them cheap, so any stream may still need it.
    fn drop(&mut self) {
        _ = self.memory.context.streams.drain();
    }
}

impl Module {
    /// Loads PTX, a cubin or a fatbin. PTX that does not compile gives the compiler's log.
    ///
    /// # Safety
    /// A cubin or fatbin is whole and well-formed: the driver reads it without knowing its length.
    #[track_caller]
    pub unsafe fn load(device: &Device, image: impl AsRef<[u8]>) -> Result<Self> {
        // SAFETY: the caller vouches for the image.
        api("load", || unsafe { Self::new(device, image.as_ref()) })
    }

    /// Compiles CUDA C++ for `device` with NVRTC, and loads it. `options` are NVRTC's, such as
    /// `-DTILE=32`. Source that does not compile gives the compiler's log.
    ///
    /// # Safety
    /// This hands `source` and `options` to native code, which loads whatever they describe.
    #[track_caller]
    pub unsafe fn compile(device: &Device, source: &str, options: &[&str]) -> Result<Self> {
        api("compile", || {
            let context = &device.core().context;
            context.health.check()?;
            // SAFETY: the compiler's output is well-formed.
            unsafe { Self::new(device, &context.driver.compile(source, options)?) }
        })
    }

    unsafe fn new(device: &Device, image: &[u8]) -> Result<Self> {
        let memory = device.core().memory.clone();
        memory.context.health.check()?;
        // SAFETY: the caller vouches for the image.
        let module = memory
            .allocator
            .with_recovery(|| unsafe { memory.context.driver.load_module(image) })?;
        log::debug!("device {}: loaded a module of {} bytes", device.id(), image.len());
        Ok(Self(Disposed::new(Arc::new(Loaded { module, memory }))))
    }

    /// The kernel of this name. In CUDA C++, declare it `extern "C"`.
    #[track_caller]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        api("kernel", || {
            let Loaded { module, memory } = &**self.0;
            memory.context.health.check()?;
            let function = memory.allocator.with_recovery(|| module.function(name))?;
            Ok(Kernel::new(memory, name, function, Some(Arc::clone(&self.0))))
        })
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module on {}", self.0.memory.context)
    }
}

/// A kernel of one device, for [`Stream::launch`](crate::Stream::launch).
#[derive(Clone)]
pub struct Kernel(pub(super) Disposed<Arc<KernelCore>>);

pub(super) struct KernelCore {
    name: String,
    pub(super) function: Box<dyn Function>,
    pub(super) limits: FunctionLimits,
    pub(super) context: Arc<Context>,
    _module: Option<Arc<Loaded>>,
}

impl Kernel {
    fn new(
        memory: &Memory,
        name: &str,
        function: Box<dyn Function>,
        module: Option<Arc<Loaded>>,
    ) -> Self {
        let core = KernelCore {
            name: name.to_owned(),
            limits: function.limits(),
            function,
            context: memory.context.clone(),
            _module: module,
        };
        Self(Disposed::new(Arc::new(core)))
    }

    /// A closure that stands in for a kernel on the host backend. It runs in the stream's order, once
    /// for each launch, and cannot call the library. An error or a panic in it loses the device, as a
    /// kernel's fault does.
    #[track_caller]
    pub fn from_closure(
        device: &Device,
        name: &str,
        body: impl Fn(&HostCall<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        api("from_closure", || {
            let memory = &device.core().memory;
            memory.context.health.check()?;
            Ok(Self::new(
                memory,
                name,
                memory.context.driver.load_closure(name, Box::new(body))?,
                None,
            ))
        })
    }

    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }
}

impl fmt::Display for KernelCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("kernel ").and_then(|()| Quoted(&self.name).fmt(f))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", *self.0, self.0.context)
    }
}
