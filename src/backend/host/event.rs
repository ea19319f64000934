//! The host backend's events.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::capture::CapturedWork;
use super::check::{Clock, Moment};
use super::device::HostDevice;
use crate::backend::{RawEvent, own};
use crate::config::check::Live;
use crate::error::{Error, Result};

impl Moment {
    pub(super) fn is_done(&self, device: &HostDevice) -> Result<bool> {
        let done = match &device.checking {
            Some(checking) => checking.poll(self),
            None => self.position.is_done(),
        };
        // Work that a lost device skipped is not done.
        device.executor.health.check_not_lost().map(|()| done)
    }

    pub(super) fn wait(&self, device: &HostDevice) -> Result<()> {
        match &device.checking {
            Some(checking) => checking.finish(self),
            None => self.position.wait(),
        }
        device.executor.health.check_not_lost()
    }
}

#[derive(Clone)]
pub(super) enum Recorded {
    Never,
    Live(Moment, Arc<OnceLock<Instant>>),
    Captured(Arc<CapturedWork>, Clock),
}

pub(super) struct HostEvent {
    pub(super) device: Arc<HostDevice>,
    pub(super) timed: bool,
    pub(super) recorded: Mutex<Recorded>,
    pub(super) _live: Option<Live>,
}

impl HostEvent {
    fn live(&self) -> Result<(Moment, Arc<OnceLock<Instant>>)> {
        match self.recorded.lock().clone() {
            Recorded::Live(moment, time) => Ok((moment, time)),
            _ => Err(Error::invalid("the event was not recorded on a running stream")),
        }
    }

    fn time(&self) -> Result<Instant> {
        self.live()?.1.get().copied().ok_or_else(|| Error::invalid("the event has no time"))
    }
}

impl RawEvent for HostEvent {
    fn is_done(&self) -> Result<bool> {
        self.device.call("query_event")?;
        self.live()?.0.is_done(&self.device)
    }

    fn synchronize(&self) -> Result<()> {
        self.device.call("synchronize_event")?;
        self.live()?.0.wait(&self.device)
    }

    fn elapsed_since(&self, start: &dyn RawEvent) -> Result<Duration> {
        self.device.call("elapsed_time")?;
        Ok(self.time()?.saturating_duration_since(own::<Self>(start).time()?))
    }
}
