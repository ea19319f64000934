//! The pool of a device's untimed events.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::backend::{Driver, RawEvent};
use crate::error::Result;

const MAX_IDLE: usize = 256;

/// An event that nobody records again while another holds it. Waits that were queued on it are not
/// affected by a later record.
pub(super) type SharedEvent = Arc<dyn RawEvent>;

#[derive(Default)]
pub(crate) struct EventPool {
    idle: Mutex<Vec<SharedEvent>>,
    count: AtomicUsize,
}

impl EventPool {
    /// An event that has no other holder. Give it back, whatever becomes of it.
    #[inline]
    pub(super) fn take(&self, driver: &dyn Driver) -> Result<SharedEvent> {
        let mut idle = self.idle.lock();
        // A waiter may still hold an event that its stream has given back.
        if let Some(index) = idle.iter_mut().rposition(|event| Arc::get_mut(event).is_some()) {
            return Ok(idle.swap_remove(index));
        }
        drop(idle);
        let event = driver.create_event(false)?;
        self.count.fetch_add(1, Relaxed);
        Ok(event.into())
    }

    pub(super) fn give_back(&self, events: impl IntoIterator<Item = SharedEvent>) {
        let mut idle = self.idle.lock();
        idle.extend(events);
        if idle.len() > MAX_IDLE {
            self.count.fetch_sub(idle.len() - MAX_IDLE, Relaxed);
            idle.truncate(MAX_IDLE);
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }
}
