//! An open device, with its streams, memory and handles.

use std::fmt;
use std::panic::Location;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use bytesize::ByteSize;
use parking_lot::Mutex;

use super::Stream;
use crate::backend::{Builtin, Library, Properties};
use crate::config::Backend;
use crate::device::OpenDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::handles::Handles;
use crate::memory::{Memory, PinnedBuffer};
use crate::process::entry::{self, Disposed, api};

/// An open device, from [`GpuDeviceManager::device`](crate::GpuDeviceManager::device). Clones are the
/// same device.
#[derive(Clone)]
pub struct Device(Disposed<Arc<DeviceCore>>);

pub(crate) struct DeviceCore {
    pub(crate) open: Arc<OpenDevice>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) handles: Arc<Handles>,
    /// Set on first use: `None` if this device cannot have them.
    pub(crate) split_kernels: OnceLock<Option<Builtin>>,
    /// It holds the device in turn, until a release takes it.
    default_stream: Mutex<Option<Stream>>,
}

impl DeviceCore {
    /// Gives the device its default stream and cuBLAS handle. A failure leaves nothing behind.
    pub(crate) fn start(open: Arc<OpenDevice>) -> Result<Arc<Self>> {
        let memory = Memory::new(open.clone())?;
        let handles = Arc::new(Handles::new(memory.clone()));
        handles.prime(Library::Cublas)?;
        let core = Arc::new(Self {
            open,
            memory,
            handles,
            split_kernels: OnceLock::new(),
            default_stream: Mutex::new(None),
        });
        let stream = Stream::create(&core, 0)?;
        stream.set_label("default");
        *core.default_stream.lock() = Some(stream);
        let OpenDevice {
            properties: Properties { id, name, total_memory, .. },
            settings,
            driver,
            ..
        } = &*core.open;
        let (memory, versions) = (ByteSize(*total_memory), &driver.capabilities().versions);
        log::info!(
            "opened device {id}: {name}, {memory}; {} backend, {versions}",
            settings.backend
        );
        Ok(core)
    }

    pub(crate) fn default_stream(&self) -> Result<Stream> {
        self.open.health.check()?;
        self.default_stream
            .lock()
            .clone()
            .ok_or_else(|| ErrorKind::Released { device: self.open.id() }.into())
    }

    /// Closes the streams, waits for their work, and frees all that users do not hold. The device is
    /// released even if this fails.
    pub(crate) fn release(&self) -> Result<()> {
        let Self { open, memory, handles, default_stream, .. } = self;
        open.health.release();
        memory.caches().iter().for_each(|cache| cache.close());
        memory.timelines.close_all();
        let stream = default_stream.lock().take();
        drop(stream);
        let result =
            memory.timelines.synchronize().map_err(|error| open.abandon("release", &error));
        let result = result.and(memory.trim());
        handles.destroy_idle();
        entry::drop_deferred();
        open.stop_trace();
        let (id, in_use) = (open.id(), memory.usage().0);
        if in_use > 0 {
            log::warn!(
                "device {id}: {} of buffers are alive at release{}",
                ByteSize(in_use),
                memory.largest()
            );
        }
        log::info!("released device {id}: {}", open.properties.name);
        result
    }
}

impl Device {
    pub(crate) fn new(core: Arc<DeviceCore>) -> Self {
        Self(Disposed::new(core))
    }

    pub(crate) fn core(&self) -> &Arc<DeviceCore> {
        &self.0
    }

    /// The device's id.
    pub fn id(&self) -> u32 {
        self.0.open.id()
    }

    /// The backend that the device belongs to.
    pub fn backend(&self) -> Backend {
        self.0.open.settings.backend
    }

    /// The device's identity, size and limits.
    pub fn properties(&self) -> &Properties {
        &self.0.open.properties
    }

    /// The stream that the device was opened with. It is an ordinary non-blocking stream.
    #[track_caller]
    pub fn default_stream(&self) -> Result<Stream> {
        api("default_stream", || self.0.default_stream())
    }

    /// A new non-blocking stream.
    #[track_caller]
    pub fn create_stream(&self) -> Result<Stream> {
        api("create_stream", || Stream::create(&self.0, 0))
    }

    /// A new stream whose kernels start before those of streams with a lower priority. Priorities go
    /// from 0, the default, to [`highest_priority`](Self::highest_priority).
    #[track_caller]
    pub fn create_stream_with_priority(&self, priority: u32) -> Result<Stream> {
        api("create_stream_with_priority", || match self.highest_priority() {
            highest if priority <= highest => Stream::create(&self.0, priority),
            highest => Err(Error::invalid(format!(
                "priority {priority} is out of range: the highest is {highest}"
            ))),
        })
    }

    /// The most urgent priority of a stream. The host backend takes priorities and ignores them.
    pub fn highest_priority(&self) -> u32 {
        self.0.open.driver.capabilities().highest_priority
    }

    /// `len` zeroed elements of pinned host memory. They come from the pool while its limit allows,
    /// and are pinned for this buffer alone beyond that.
    #[track_caller]
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let place = Location::caller();
        api("alloc_pinned", || PinnedBuffer::new(&self.0.memory, len, place))
    }

    /// Waits for the work queued so far on all of the device's streams, dropped ones too. It does not
    /// wait for other libraries' streams, and does not disturb a capture.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        api("synchronize", || {
            self.0.open.health.check().and_then(|()| self.0.memory.timelines.synchronize())
        })
    }

    /// Gives cached device memory and idle pinned memory back to the system, for other libraries and
    /// processes to have. It waits for the work on buffers that were dropped, and on a GPU unpinning
    /// waits for the whole device.
    #[track_caller]
    pub fn trim(&self) -> Result<()> {
        api("trim", || self.0.open.health.check().and_then(|()| self.0.memory.trim()))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.0.open, self.properties().name)
    }
}
