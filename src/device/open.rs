//! One opening of a device. Everything made on it holds it, so it outlives them all.

use std::fmt;
use std::sync::Arc;

use crate::backend::{self, Driver, Health, Platform, Properties};
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};

pub(crate) struct OpenDevice {
    pub(crate) manager: u64,
    pub(crate) properties: Properties,
    pub(crate) settings: Settings,
    pub(crate) health: Arc<Health>,
    pub(crate) driver: Box<dyn Driver>,
}

impl OpenDevice {
    pub(crate) fn open(
        manager: u64,
        platform: &dyn Platform,
        id: u32,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let properties = platform.properties(id)?;
        let health = Arc::new(Health::new(id));
        let driver = platform.open(id, health.clone())?;
        Ok(Arc::new(Self { manager, properties, settings: settings.clone(), health, driver }))
    }

    pub(crate) fn id(&self) -> u32 {
        self.properties.id
    }

    /// The byte to fill reused memory with, in checking mode.
    #[inline]
    pub(crate) fn poison(&self) -> Option<u8> {
        self.settings.checker.as_ref().map(|_| backend::host::POISON)
    }

    /// Checks that work on this device may use an object of `owner`. One that is `shared` may come
    /// from any device of the same manager.
    #[inline]
    pub(crate) fn admit(&self, owner: &OpenDevice, shared: bool) -> Result<()> {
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
        if self.health.check_not_lost().is_ok() {
            self.driver.halt(format!("could not {step}: {error}"));
        }
    }
}

impl fmt::Display for OpenDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {} of manager {}", self.id(), self.manager)
    }
}
