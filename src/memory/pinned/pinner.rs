//! Pins host memory for one device, and counts it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::backend::{Address, Allocation};
use crate::context::Context;
use crate::error::Result;

pub(super) struct Pinner {
    pub(super) context: Arc<Context>,
    /// The bytes that are pinned, and the most that were.
    totals: Mutex<(u64, u64)>,
}

impl Pinner {
    pub(super) fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context, totals: Mutex::default() })
    }

    pub(super) fn totals(&self) -> (u64, u64) {
        *self.totals.lock()
    }

    pub(super) fn pin(self: &Arc<Self>, bytes: usize) -> Result<Slab> {
        let memory = self.context.driver.alloc_pinned(bytes)?;
        let (now, peak) = &mut *self.totals.lock();
        *now += bytes as u64;
        *peak = (*peak).max(*now);
        Ok(Slab { memory, bytes, pinner: self.clone() })
    }
}

/// Memory that stays pinned until this is dropped.
pub(super) struct Slab {
    memory: Box<dyn Allocation>,
    pub(super) bytes: usize,
    pinner: Arc<Pinner>,
}

impl Slab {
    pub(super) fn address(&self) -> Address {
        self.memory.address()
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        self.pinner.totals.lock().0 -= self.bytes as u64;
    }
}
