//! What ranks find each other by.

use std::fmt;

use crate::backend::GroupId;
use crate::device::Device;
use crate::error::Result;
use crate::process::entry::api;

/// Names one group of ranks. It serves one attempt to join them, while its maker's process lives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CommunicatorId(pub(super) GroupId);

impl CommunicatorId {
    /// A new id, of `device`'s backend. For one of `cuda`, NCCL listens on a socket until all ranks
    /// have joined.
    #[track_caller]
    pub fn new(device: &Device) -> Result<Self> {
        api("CommunicatorId::new", || {
            let context = &device.core().context;
            context.health.check().and_then(|()| context.driver.new_group_id()).map(Self)
        })
    }

    /// The bytes to pass to other processes. On a GPU they are an `ncclUniqueId`.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0
    }

    /// The id that gave these bytes.
    pub fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(bytes)
    }
}

impl fmt::Debug for CommunicatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommunicatorId").finish_non_exhaustive()
    }
}
