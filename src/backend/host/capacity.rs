//! A host device's memory as a count of bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytesize::ByteSize;

use crate::error::{Error, Result};

/// The size of a device, which outlasts each opening of it.
pub(super) struct Capacity {
    pub(super) total: u64,
    used: AtomicU64,
}

impl Capacity {
    pub(super) fn new(total: u64) -> Self {
        Self { total, used: AtomicU64::new(0) }
    }

    pub(super) fn free(&self) -> u64 {
        self.total - self.used.load(Relaxed)
    }

    pub(super) fn take(self: &Arc<Self>, bytes: usize) -> Result<Share> {
        let grow = |used: u64| used.checked_add(bytes as u64).filter(|&used| used <= self.total);
        match self.used.fetch_update(Relaxed, Relaxed, grow) {
            Ok(_) => Ok(Share { capacity: self.clone(), bytes }),
            Err(_) => Err(Error::exhausted(format!("the device has {}", ByteSize(self.total)))),
        }
    }
}

/// Bytes counted against a [`Capacity`] until this is dropped.
pub(super) struct Share {
    capacity: Arc<Capacity>,
    pub(super) bytes: usize,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.capacity.used.fetch_sub(self.bytes as u64, Relaxed);
    }
}
