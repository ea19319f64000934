//! A host device's memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytesize::ByteSize;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::backend::{ALIGNMENT, Address, MemoryInfo};
use crate::config::check::Live;
use crate::error::{Error, Result};
use crate::process::HeapBytes;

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

pub(super) struct Allocation {
    pub(super) storage: HeapBytes,
    pub(super) share: Share,
}

pub(super) struct HostMemory {
    capacity: Arc<Capacity>,
    peak: AtomicU64,
    allocations: Mutex<FxHashMap<Address, (Allocation, Option<Live>)>>,
}

impl HostMemory {
    pub(super) fn new(capacity: Arc<Capacity>) -> Self {
        Self { capacity, peak: AtomicU64::new(0), allocations: Mutex::default() }
    }

    pub(super) fn alloc(&self, bytes: usize, live: Option<Live>) -> Result<Address> {
        let Capacity { total, used } = &*self.capacity;
        let grow = |used: u64| used.checked_add(bytes as u64).filter(|used| used <= total);
        let before = used
            .fetch_update(Relaxed, Relaxed, grow)
            .map_err(|_| Error::exhausted(format!("the device has {}", ByteSize(*total))))?;
        let share = Share { capacity: self.capacity.clone(), bytes };
        let storage = HeapBytes::new(bytes, ALIGNMENT)?;
        self.peak.fetch_max(before + bytes as u64, Relaxed);
        let address = storage.address();
        self.allocations.lock().insert(address, (Allocation { storage, share }, live));
        Ok(address)
    }

    /// Hands an allocation to the work that will free it.
    pub(super) fn take(&self, address: Address) -> Result<Allocation> {
        let found = self.allocations.lock().remove(&address).map(|entry| entry.0);
        found.ok_or_else(|| Error::invalid(format!("{address:#x} is not allocated")))
    }

    pub(super) fn info(&self) -> MemoryInfo {
        let free = self.capacity.free();
        let peak_reserved = self.peak.load(Relaxed);
        MemoryInfo { free, reserved: self.capacity.total - free, peak_reserved }
    }
}
