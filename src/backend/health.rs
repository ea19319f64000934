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
    /// The error that every call gives from now on.
    lost: OnceLock<Error>,
    /// Whether its work can be aborted, and then looks as if it were done. That of collectives can.
    is_abortable: AtomicBool,
    /// The devices that have waited for abortable work of this one, and so are lost with it.
    dependents: Mutex<Vec<Weak<Health>>>,
}

impl Health {
    pub(crate) fn new(device: u32) -> Self {
        let (released, lost, is_abortable, dependents) = Default::default();
        Self { device, released, lost, is_abortable, dependents }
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
        #[cold]
        fn fail(error: &Error) -> Result<()> {
            Err(error.clone())
        }
        self.lost.get().map_or(Ok(()), fail)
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
        self.set_lost(ErrorKind::DeviceLost { device: self.device, cause }.into())
    }

    /// Like [`lose`](Self::lose), for a cause that reads as `prefix` and then `source`.
    pub(crate) fn lose_by(&self, prefix: &str, source: Error) -> Error {
        let kind =
            ErrorKind::DeviceLost { device: self.device, cause: format!("{prefix}{source}") };
        self.set_lost(Error::from(kind).caused_by(source))
    }

    fn set_lost(&self, error: Error) -> Error {
        if self.lost.set(error.clone()).is_ok() {
            log::error!("{error}");
            let dependents = std::mem::take(&mut *self.dependents.lock());
            for dependent in dependents.iter().filter_map(Weak::upgrade) {
                dependent.lose_by(
                    "it has waited for work that may have been cut short: ",
                    error.clone(),
                );
            }
        }
        self.lost.wait().clone()
    }

    /// Call before such work is queued.
    pub(crate) fn expect_aborts(&self) {
        self.is_abortable.store(true, SeqCst);
    }

    /// Call before this device waits for work of `other`. If that work can be aborted, the wait ends
    /// as usual, and what follows it would take garbage for a result. So this device is then lost too.
    pub(crate) fn depend_on(self: &Arc<Self>, other: &Self) -> Result<()> {
        if std::ptr::eq(&**self, other) || !other.is_abortable.load(SeqCst) {
            return Ok(());
        }
        self.expect_aborts();
        let mut dependents = other.dependents.lock();
        dependents.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(self));
        dependents.push(Arc::downgrade(self));
        other.check_not_lost()
    }
}
