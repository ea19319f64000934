//! What the objects of one host device share.

use std::sync::Arc;

use parking_lot::RwLock;

use super::check::Checking;
use super::memory::{Capacity, HostMemory};
use crate::backend::Health;
use crate::config::check::{Fault, Live};
use crate::error::{Error, ErrorKind, Result};

pub(super) struct HostDevice {
    pub(super) id: u32,
    pub(super) core: Arc<Core>,
    pub(super) memory: HostMemory,
    pub(super) checking: Option<Arc<Checking>>,
    _live: Option<Live>,
}

/// The part of a device that its queued work needs.
pub(super) struct Core {
    pub(super) health: Arc<Health>,
    /// Held shared by running work, so that a wait for the whole device can wait for it.
    running: RwLock<()>,
}

impl Core {
    /// Runs `work` unless the device is lost. If it fails, the device is.
    pub(super) fn run(&self, work: impl FnOnce() -> Result<(), String>) {
        // Skipped work must not queue up behind a wait for the whole device.
        let _running = (!self.health.is_lost()).then(|| self.running.read());
        if !self.health.is_lost()
            && let Err(cause) = work()
        {
            self.health.lose(cause);
        }
    }

    /// Waits for the work that is running.
    pub(super) fn synchronize_device(&self) {
        drop(self.running.write());
    }
}

impl HostDevice {
    pub(super) fn new(
        id: u32,
        health: Arc<Health>,
        capacity: Arc<Capacity>,
        checking: Option<Arc<Checking>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            core: Arc::new(Core { health, running: RwLock::new(()) }),
            memory: HostMemory::new(capacity),
            _live: checking.as_ref().map(|checking| checking.checker.count("device")),
            checking,
        })
    }

    /// Begins a call of the seam, which fails if the device is lost or a fault is due.
    pub(super) fn call(&self, function: &'static str) -> Result<()> {
        self.core.health.check_not_lost()?;
        match self.checking.as_ref().and_then(|checking| checking.checker.next_call()) {
            None => Ok(()),
            Some(Fault::OutOfMemory) => Err(Error::exhausted(format!("injected in {function}"))),
            Some(Fault::LostDevice) => {
                Err(self.core.health.lose(format!("injected in {function}")))
            }
            Some(Fault::FailedCall) => {
                Err(ErrorKind::Driver { function, code: 1, text: "injected".to_owned() }.into())
            }
        }
    }

    pub(super) fn count(&self, kind: &'static str) -> Option<Live> {
        self.checking.as_ref().map(|checking| checking.checker.count(kind))
    }
}
