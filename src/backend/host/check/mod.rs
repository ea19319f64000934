//! Checking mode, below the seam: a lazy scheduler, a race detector, and poison.

mod races;
mod schedule;

use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;

pub(super) use races::{Clock, Detector};

use self::schedule::Schedule;
use super::worker::Position;
use crate::backend::Address;
use crate::config::check::Checker;
use crate::error::Result;

/// A NaN in every float type.
pub(crate) const POISON: u8 = 0xFF;

/// A place in a stream's work, and what the race detector knows to come before it.
#[derive(Clone)]
pub(super) struct Moment {
    pub(super) position: Position,
    pub(super) clock: Clock,
}

pub(super) struct Checking {
    pub(super) checker: Checker,
    pub(super) detector: Mutex<Detector>,
    schedule: Arc<Schedule>,
}

impl Checking {
    pub(super) fn new(checker: Checker) -> Self {
        Self {
            schedule: Arc::new(Schedule::new(checker.seed())),
            checker,
            detector: Mutex::default(),
        }
    }

    /// Notes that a worker has new work, and runs it up to `backlog`.
    pub(super) fn pushed(&self, backlog: &Position) {
        self.schedule.activate(&backlog.worker);
        self.schedule.finish(backlog);
    }

    pub(super) fn expect_callback(&self, position: Position) -> Result<()> {
        self.schedule.expect_callback(position)
    }

    /// Runs one command of any worker that is ready, and tells whether there was one.
    pub(super) fn run_any(&self) -> bool {
        self.schedule.run_any()
    }

    pub(super) fn poll(&self, moment: &Moment) -> bool {
        let done = self.schedule.poll(&moment.position);
        if done {
            self.detector.lock().observe(&moment.clock);
        }
        done
    }

    pub(super) fn finish(&self, moment: &Moment) {
        self.schedule.finish(&moment.position);
        self.detector.lock().observe(&moment.clock);
    }

    /// # Safety
    /// The range is writable, and nothing else uses it.
    pub(super) unsafe fn allocated(&self, address: Address, bytes: usize) {
        self.detector.lock().forget_memory(address, bytes);
        // SAFETY: as above.
        unsafe { ptr::write_bytes(address as *mut u8, POISON, bytes) };
    }
}
