//! Whether a device takes work. Both sides of the seam see it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::error::{Error, ErrorKind, Result};

/// A lost device takes no work, and no wait on it succeeds. What it had started may touch memory
/// until the backend has waited for it.
pub(crate) struct Health {
    device: u32,
    released: AtomicBool,
    lost: OnceLock<String>,
    /// The devices that are lost with this one.
    followers: Mutex<Vec<Weak<Health>>>,
}

impl Health {
    pub(crate) fn new(device: u32) -> Self {
        Self {
            device,
            released: AtomicBool::new(false),
            lost: OnceLock::new(),
            followers: Mutex::default(),
        }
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
        !self.is_released() && !self.is_lost()
    }

    #[inline]
    pub(crate) fn is_lost(&self) -> bool {
        self.lost.get().is_some()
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
            let error = self.lost_error(self.lost.wait());
            log::error!("{error}");
            let followers = std::mem::take(&mut *self.followers.lock());
            for follower in followers.iter().filter_map(Weak::upgrade) {
                follower
                    .lose(format!("it has waited for work that may have been cut short: {error}"));
            }
        }
        self.lost_error(self.lost.wait())
    }

    /// From now on this device is lost with `leader`. An error if that is lost already.
    pub(crate) fn follow(self: &Arc<Self>, leader: &Self) -> Result<()> {
        let mut followers = leader.followers.lock();
        if !followers.iter().any(|known| known.as_ptr() == Arc::as_ptr(self)) {
            followers.push(Arc::downgrade(self));
        }
        leader.check_not_lost()
    }

    #[cold]
    fn lost_error(&self, cause: &str) -> Error {
        ErrorKind::DeviceLost { device: self.device, cause: cause.to_owned() }.into()
    }
}
