//! One opening of a device. Everything made on it holds it, so it outlives them all.

pub(crate) mod copied;
pub(crate) mod event;
pub(crate) mod point;
pub(crate) mod registry;
pub(crate) mod timeline;
pub(crate) mod watch;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::backend::{self, Driver, Health, Platform, Properties};
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::trace::{Recorder, TraceFile};

pub(crate) struct Context {
    pub(crate) manager: u64,
    pub(crate) properties: Properties,
    pub(crate) settings: Settings,
    pub(crate) health: Arc<Health>,
    pub(crate) driver: Box<dyn Driver>,
    is_observed: AtomicBool,
    recorder: Mutex<Option<Arc<Recorder>>>,
}

impl Context {
    pub(crate) fn open(
        manager: u64,
        platform: &dyn Platform,
        id: u32,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let properties = platform.properties(id)?;
        let health = Arc::new(Health::new(id));
        let driver = platform.open(id, health.clone())?;
        let (is_observed, recorder) = Default::default();
        let device = Self { manager, properties, settings, health, driver, is_observed, recorder };
        device.set_recorder(None);
        Ok(Arc::new(device))
    }

    /// Whether operations are traced, marked for a profiler or waited for.
    #[inline]
    pub(crate) fn is_observed(&self) -> bool {
        self.is_observed.load(Relaxed)
    }

    pub(crate) fn recorder(&self) -> Option<Arc<Recorder>> {
        self.recorder.lock().clone()
    }

    /// This waits for the device.
    pub(crate) fn new_recorder(&self, file: &Arc<TraceFile>) -> Result<Arc<Recorder>> {
        let name = format!("{self}: {}", self.properties.name);
        let process = (self.manager * 1000 + u64::from(self.id()), name);
        Recorder::start(file.clone(), &*self.driver, process).map(Arc::new)
    }

    pub(crate) fn set_recorder(&self, recorder: Option<Arc<Recorder>>) {
        let mut current = self.recorder.lock();
        let is_observed = recorder.is_some() || self.settings.sync || cfg!(feature = "nvtx");
        self.is_observed.store(is_observed, Relaxed);
        *current = recorder;
    }

    pub(crate) fn id(&self) -> u32 {
        self.properties.id
    }

    /// The byte to fill reused memory with, in checking mode.
    #[inline]
    pub(crate) fn poison(&self) -> Option<u8> {
        self.settings.checker.as_ref().map(|_| backend::POISON)
    }

    /// Checks that work on this device may use an object of `owner`. One that is `shared` may come
    /// from any device of the same manager.
    #[inline]
    pub(crate) fn check_owner(&self, owner: &Context, shared: bool) -> Result<()> {
        if std::ptr::eq(self, owner) {
            return Ok(());
        }
        owner.health.check()?;
        if shared && owner.manager == self.manager { Ok(()) } else { Err(owner.mismatch(self)) }
    }

    #[cold]
    pub(crate) fn mismatch(&self, expected: impl fmt::Display) -> Error {
        ErrorKind::DeviceMismatch { expected: expected.to_string(), found: self.to_string() }.into()
    }

    /// Gives up on the device when a step that cannot be put off has failed. After that nothing can
    /// be queued and nothing runs, so memory is safe to let go.
    #[cold]
    pub(crate) fn abandon(&self, step: &str, error: &Error) {
        self.health.lose(format!("could not {step}: {error}"));
        self.driver.synchronize_device();
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {} of manager {}", self.id(), self.manager)
    }
}
