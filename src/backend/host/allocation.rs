//! Memory that has a fixed address.

use std::sync::Arc;

use super::capacity::Share;
use super::device::HostDevice;
use crate::backend::{ALIGNMENT, Address, Allocation};
use crate::config::check::Live;
use crate::error::Result;
use crate::process::HeapBytes;

/// Pinned memory, or a segment of the device's.
pub(super) struct HostAllocation {
    storage: HeapBytes,
    segment: Option<(Arc<HostDevice>, Share)>,
    _live: Option<Live>,
}

impl HostAllocation {
    pub(super) fn pinned(device: &HostDevice, bytes: usize) -> Result<Self> {
        Self::new(device, bytes, "pinned allocation")
    }

    pub(super) fn segment(device: &Arc<HostDevice>, bytes: usize) -> Result<Self> {
        let share = device.capacity.take(bytes)?;
        let mut allocation = Self::new(device, bytes, "allocation")?;
        allocation.segment = Some((device.clone(), share));
        Ok(allocation)
    }

    fn new(device: &HostDevice, bytes: usize, kind: &'static str) -> Result<Self> {
        let storage = HeapBytes::new(bytes, ALIGNMENT)?;
        if let Some(checking) = &device.checking {
            // SAFETY: the memory is fresh, so nothing else has its address.
            unsafe { checking.allocated(storage.address(), bytes) };
        }
        Ok(Self { storage, segment: None, _live: device.count(kind) })
    }
}

impl Allocation for HostAllocation {
    fn address(&self) -> Address {
        self.storage.address()
    }
}

impl Drop for HostAllocation {
    fn drop(&mut self) {
        if let Some((device, share)) = &self.segment {
            device.take_away(self.storage.address(), share.bytes);
        }
    }
}
