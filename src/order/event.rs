//! The pool of a device's untimed events.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::backend::{Driver, Signal};
use crate::error::Result;

const MAX_IDLE: usize = 256;

#[derive(Default)]
pub(super) struct EventPool {
    idle: Mutex<Vec<Box<dyn Signal>>>,
    count: AtomicUsize,
}

impl EventPool {
    pub(super) fn take(self: &Arc<Self>, driver: &dyn Driver) -> Result<PooledEvent> {
        let idle = self.idle.lock().pop();
        let signal = match idle {
            Some(signal) => signal,
            None => {
                driver.create_signal(false).inspect(|_| _ = self.count.fetch_add(1, Relaxed))?
            }
        };
        Ok(PooledEvent { signal: Some(signal), pool: self.clone() })
    }

    pub(super) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }
}

/// An event that nobody records again while this exists. Waits that were queued on it are not
/// affected by a later record.
pub(super) struct PooledEvent {
    signal: Option<Box<dyn Signal>>,
    pool: Arc<EventPool>,
}

impl PooledEvent {
    pub(super) fn signal(&self) -> &dyn Signal {
        self.signal.as_deref().expect("only `drop` takes the signal")
    }
}

impl Drop for PooledEvent {
    fn drop(&mut self) {
        let mut idle = self.pool.idle.lock();
        if idle.len() < MAX_IDLE {
            idle.extend(self.signal.take());
        } else {
            self.pool.count.fetch_sub(1, Relaxed);
        }
    }
}
