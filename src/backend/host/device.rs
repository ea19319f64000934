//! What the objects of one host device share.

use std::sync::Arc;

use super::check::Checking;
use super::executor::Executor;
use super::memory::{Capacity, HostMemory};
use crate::backend::Health;
use crate::config::check::{Fault, Live};
use crate::error::{Error, ErrorKind, Result};

pub(super) struct HostDevice {
    pub(super) id: u32,
    pub(super) executor: Arc<Executor>,
    pub(super) memory: HostMemory,
    pub(super) checking: Option<Arc<Checking>>,
    _live: Option<Live>,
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
            executor: Executor::new(health),
            memory: HostMemory::new(capacity),
            _live: checking.as_ref().map(|checking| checking.checker.count("device")),
            checking,
        })
    }

    /// Begins a call of the seam, which fails if the device is lost or a fault is due.
    pub(super) fn call(&self, function: &'static str) -> Result<()> {
        self.executor.health.check_not_lost()?;
        match self.checking.as_ref().and_then(|checking| checking.checker.next_call()) {
            None => Ok(()),
            Some(Fault::OutOfMemory) => Err(Error::exhausted(format!("injected in {function}"))),
            Some(Fault::LostDevice) => {
                Err(self.executor.health.lose(format!("injected in {function}")))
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
