//! Runs a device's work, unless the device is lost.

use std::sync::Arc;

use parking_lot::RwLock;

use crate::backend::Health;

/// The part of a device that its queued work needs.
pub(super) struct Executor {
    pub(super) health: Arc<Health>,
    /// Held shared by running work, so that `synchronize_device` can wait for it.
    running: RwLock<()>,
}

impl Executor {
    pub(super) fn new(health: Arc<Health>) -> Arc<Self> {
        Arc::new(Self { health, running: RwLock::new(()) })
    }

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
