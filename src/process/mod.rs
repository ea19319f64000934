//! What the library shares with the process around it: its life cycle, the way in, its threads.

pub(crate) mod deferred;
pub(crate) mod entry;
mod heap;
pub(crate) mod life;

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;
use std::{mem, thread};

pub(crate) use heap::{HeapBytes, zeroed_bytes};
use parking_lot::lock_api;
use spin::mutex::SpinMutex;
use spin::relax::Yield;

use crate::error::{Error, Result};

/// For what is held for nanoseconds, and never across a call of the driver. A lock that parks its waiters needs a
/// second atomic exchange to unlock, and those exchanges are much of an allocation's or a launch's own time.
pub(crate) type SpinLock<T> = lock_api::Mutex<SpinMutex<(), Yield>, T>;
pub(crate) type SpinGuard<'a, T> = lock_api::MutexGuard<'a, SpinMutex<(), Yield>, T>;

/// Starts a detached thread named `gpu-<role>`.
pub(crate) fn spawn(role: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    spawn_joinable(role, body).map(drop)
}

pub(crate) fn spawn_joinable(
    role: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<thread::JoinHandle<()>> {
    let started = thread::Builder::new().name(format!("gpu-{role}")).spawn(body);
    let failure = |cause| Error::exhausted(format!("no {role} thread: {cause}")).caused_by(cause);
    started.map_err(failure)
}

/// Runs users' code, and turns a panic into its message.
pub(crate) fn catch<R>(body: impl FnOnce() -> R) -> Result<R, String> {
    panic::catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        let owned = payload.downcast_ref::<String>().map(String::as_str);
        let message = owned.or(payload.downcast_ref::<&str>().copied());
        let message = message.unwrap_or("no message").to_owned();
        // The payload is the user's too. What its drop panics with is leaked, or this might not end.
        _ = panic::catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(mem::forget);
        message
    })
}

/// Pauses between polls: briefly at first, then long enough to leave the core to others.
#[derive(Default)]
pub(crate) struct Backoff {
    pauses: u32,
}

impl Backoff {
    const SPINS: u32 = 32;
    const YIELDS: u32 = 512;

    /// Whether the polling has gone on for so long that each pause is a sleep.
    pub(crate) fn is_sleeping(&self) -> bool {
        self.pauses >= Self::YIELDS
    }

    pub(crate) fn pause(&mut self) {
        match self.pauses.checked_sub(Self::YIELDS) {
            None if self.pauses < Self::SPINS => (0..4).for_each(|_| std::hint::spin_loop()),
            None => thread::yield_now(),
            Some(sleeps) => thread::sleep(Duration::from_micros(u64::from(sleeps.min(500)))),
        }
        self.pauses = self.pauses.saturating_add(1);
    }
}
