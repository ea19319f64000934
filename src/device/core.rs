//! An open device's streams, memory and handles, from its start to its release.

use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;

use crate::backend::{Library, Properties};
use crate::context::Context;
use crate::error::{ErrorKind, Result};
use crate::handles::Handles;
use crate::memory::Memory;
use crate::process::entry;
use crate::stream::Stream;

pub(crate) struct DeviceCore {
    pub(crate) context: Arc<Context>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) handles: Arc<Handles>,
    /// It holds the device in turn, until a release takes it.
    default_stream: Mutex<Option<Stream>>,
}

impl DeviceCore {
    /// Gives the device its default stream and cuBLAS handle. A failure leaves nothing behind.
    pub(crate) fn start(context: Arc<Context>) -> Result<Arc<Self>> {
        let memory = Memory::new(context.clone())?;
        let handles = Arc::new(Handles::new(memory.clone()));
        handles.prime(Library::Cublas)?;
        let core = Arc::new(Self { context, memory, handles, default_stream: Mutex::new(None) });
        let stream = Stream::create(&core, 0)?;
        stream.set_label("default");
        *core.default_stream.lock() = Some(stream);
        let Context {
            properties: Properties { id, name, total_memory, .. }, settings, driver, ..
        } = &*core.context;
        let (memory, versions) = (ByteSize(*total_memory), &driver.capabilities().versions);
        log::info!(
            "opened device {id}: {name}, {memory}; {} backend, {versions}",
            settings.backend
        );
        Ok(core)
    }

    pub(crate) fn default_stream(&self) -> Result<Stream> {
        self.context.health.check()?;
        self.default_stream
            .lock()
            .clone()
            .ok_or_else(|| ErrorKind::Released { device: self.context.id() }.into())
    }

    /// Closes the streams, waits for their work, and frees all that users do not hold. The device is
    /// released even if this fails.
    pub(crate) fn release(&self) -> Result<()> {
        let Self { context, memory, handles, default_stream, .. } = self;
        context.health.release();
        memory.caches().iter().for_each(|cache| cache.close());
        memory.timelines.close_all();
        let stream = default_stream.lock().take();
        drop(stream);
        let result = memory.timelines.drain().and(memory.trim());
        let result = context.health.check_not_lost().and(result);
        handles.destroy_idle();
        entry::drop_deferred();
        context.set_recorder(None);
        let (id, in_use) = (context.id(), memory.usage().0);
        if in_use > 0 {
            log::warn!(
                "device {id}: {} of buffers are alive at release; largest: {}",
                ByteSize(in_use),
                memory.largest().join(", ")
            );
        }
        log::info!("released device {id}: {}", context.properties.name);
        result
    }
}
