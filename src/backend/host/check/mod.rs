//! Checking mode, below the seam: a lazy scheduler, a race detector, and poison.

mod races;
mod schedule;

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;

pub(super) use races::{Clock, Detector};

use self::schedule::Schedule;
use super::memory::Allocation;
use super::worker::Position;
use crate::backend::Address;
use crate::config::check::Checker;
use crate::error::Result;
use crate::process::HeapBytes;

/// A NaN in every float type.
pub(crate) const POISON: u8 = 0xFF;

/// Freed memory stays mapped, poisoned and off limits until this much more has been freed.
const QUARANTINE_BYTES: usize = 64 << 20;
/// Frees run late like all work, but only until this much memory waits for them.
const QUEUED_FREE_BYTES: usize = 64 << 20;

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
    quarantine: Mutex<Quarantine>,
    /// The frees that may not have run, oldest first, and their bytes in all.
    queued_frees: Mutex<(VecDeque<(Position, usize)>, usize)>,
}

#[derive(Default)]
struct Quarantine {
    blocks: VecDeque<(HeapBytes, usize)>,
    bytes: usize,
}

impl Checking {
    pub(super) fn new(checker: Checker) -> Self {
        Self {
            schedule: Arc::new(Schedule::new(checker.seed())),
            checker,
            detector: Mutex::default(),
            quarantine: Mutex::default(),
            queued_frees: Mutex::default(),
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

    /// Puts an allocation off limits, and gives the work that frees it.
    pub(super) fn freed(self: &Arc<Self>, allocation: Allocation) -> Box<dyn FnOnce() + Send> {
        let Allocation { storage, share } = allocation;
        self.detector.lock().mark_freed(storage.address(), share.bytes);
        // Weakly, as the schedule holds this work.
        let checking = Arc::downgrade(self);
        Box::new(move || {
            // SAFETY: the storage is ours, and the detector has seen that no access races with this.
            unsafe { ptr::write_bytes(storage.address() as *mut u8, POISON, share.bytes) };
            if let Some(checking) = checking.upgrade() {
                checking.quarantine(storage, share.bytes);
            }
            drop(share);
        })
    }

    /// Notes a free of `bytes` that ends at `end`, and runs the oldest ones if too much is waiting.
    pub(super) fn limit_frees(&self, end: Position, bytes: usize) {
        let mut due = Vec::new();
        let mut guard = self.queued_frees.lock();
        let (frees, total) = &mut *guard;
        frees.push_back((end, bytes));
        *total += bytes;
        while frees.front().is_some_and(|free| *total > QUEUED_FREE_BYTES || free.0.is_done())
            && let Some((end, bytes)) = frees.pop_front()
        {
            *total -= bytes;
            due.push(end);
        }
        drop(guard);
        due.iter().for_each(|end| self.schedule.run_ready(end));
    }

    fn quarantine(&self, storage: HeapBytes, bytes: usize) {
        let mut quarantine = self.quarantine.lock();
        quarantine.blocks.push_back((storage, bytes));
        quarantine.bytes += bytes;
        while quarantine.bytes > QUARANTINE_BYTES
            && let Some((storage, bytes)) = quarantine.blocks.pop_front()
        {
            quarantine.bytes -= bytes;
            self.detector.lock().forget_memory(storage.address(), bytes);
        }
    }
}
