//! Whether a device takes work. Both sides of the seam see it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::error::{Error, ErrorKind, Result};

/// A lost device takes no work, and no wait on it succeeds. What it had started may touch memory
/// until [`Driver::halt`](super::Driver::halt) returns.
pub(crate) struct Health {
    device: u32,
    released: AtomicBool,
    lost: OnceLock<String>,
}

impl Health {
    pub(crate) fn new(device: u32) -> Self {
        Self { device, released: AtomicBool::new(false), lost: OnceLock::new() }
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_released() {
            return Err(ErrorKind::Released { device: self.device }.into());
        }
        self.check_not_lost()
    }

    #[inline]
    pub(crate) fn check_not_lost(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |cause| Err(self.lost_error(cause)))
    }

    #[inline]
    pub(crate) fn takes_work(&self) -> bool {
        !self.is_released() && self.lost.get().is_none()
    }

    #[inline]
    pub(crate) fn is_released(&self) -> bool {
        self.released.load(SeqCst)
    }

    pub(crate) fn release(&self) {
        self.released.store(true, SeqCst);
    }

    /// Gives the error of the first cause, which need not be this one.
    pub(crate) fn lose(&self, cause: String) -> Error {
        if self.lost.set(cause).is_ok() {
            log::error!("{}", self.lost_error(self.lost.wait()));
        }
        self.lost_error(self.lost.wait())
    }

    #[cold]
    fn lost_error(&self, cause: &str) -> Error {
        ErrorKind::DeviceLost { device: self.device, cause: cause.to_owned() }.into()
    }
}
