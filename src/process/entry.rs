//! The way into the library, for calls and for drops.
//!
//! # Note [Re-entry]
//!
//! Users' code runs in places where the library must not be entered: `run` holds our locks, and a
//! callback is on a thread that may not call the driver. Such code runs under [`Inside`]. There a
//! call is refused, and a drop is put on a list that the next call, on any thread, works off.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::life;
use crate::error::{ErrorKind, Result};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

static DEFERRED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());
static ANY_DEFERRED: AtomicBool = AtomicBool::new(false);

/// Runs the body of the public function `call`, if the library may be entered here.
#[inline]
#[track_caller]
pub(crate) fn api<R>(call: &'static str, body: impl FnOnce() -> Result<R>) -> Result<R> {
    named(call, || enter(body))
}

/// Puts `call` and the caller's place on the error of a body that touches no lock or device.
#[inline]
#[track_caller]
pub(crate) fn named<R>(call: &'static str, body: impl FnOnce() -> Result<R>) -> Result<R> {
    let place = Location::caller();
    body().map_err(|error| error.at(call, place))
}

#[inline(always)]
pub(crate) fn enter<R>(body: impl FnOnce() -> Result<R>) -> Result<R> {
    life::check()?;
    if INSIDE.get() {
        return Err(ErrorKind::Reentered.into());
    }
    drop_deferred();
    let result = body();
    drop_deferred();
    result
}

/// Call with no lock held.
#[inline]
pub(crate) fn drop_deferred() {
    #[cold]
    fn drain() {
        while ANY_DEFERRED.swap(false, Relaxed) {
            let values = mem::take(&mut *DEFERRED.lock());
            drop(values);
        }
    }
    if ANY_DEFERRED.load(Relaxed) {
        drain();
    }
}

/// Drops `value` now where that is allowed, later where not, and never after `fork` or `exit`.
#[inline]
pub(crate) fn dispose<T: Send + 'static>(value: T) {
    #[cold]
    fn defer(value: impl Send + 'static) {
        let mut deferred = DEFERRED.lock();
        deferred.push(Box::new(value));
        ANY_DEFERRED.store(true, Relaxed);
    }
    if !life::is_running() {
        mem::forget(value);
    } else if INSIDE.get() {
        defer(value);
    }
}

/// Marks this thread as running users' code. See Note [Re-entry].
pub(crate) struct Inside {
    before: bool,
}

impl Inside {
    pub(crate) fn begin() -> Self {
        Self { before: INSIDE.replace(true) }
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        INSIDE.set(self.before);
    }
}

/// Runs users' code under [`Inside`], and turns a panic into its message.
pub(crate) fn contain<R>(body: impl FnOnce() -> R) -> Result<R, String> {
    let _inside = Inside::begin();
    panic::catch_unwind(AssertUnwindSafe(body)).map_err(|payload| message(&*payload).to_owned())
}

fn message(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// A user's closure that a backend may drop on any thread and under any lock.
pub(crate) struct Contained<T>(Option<T>);

impl<T> Contained<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub(crate) fn get(&self) -> &T {
        self.0.as_ref().expect("only `into_inner` and `drop` take the value")
    }

    pub(crate) fn into_inner(mut self) -> T {
        self.0.take().expect("only `into_inner` and `drop` take the value")
    }
}

impl<T> Drop for Contained<T> {
    fn drop(&mut self) {
        if let Err(message) = contain(|| drop(self.0.take())) {
            log::error!("dropping a closure panicked: {message}");
        }
    }
}

/// The inside of a public type: it is dropped through [`dispose`].
#[derive(Clone)]
pub(crate) struct Disposed<T: Send + 'static>(ManuallyDrop<T>);

impl<T: Send + 'static> Disposed<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T: Send + 'static> Deref for Disposed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send + 'static> DerefMut for Disposed<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: Send + 'static> Drop for Disposed<T> {
    fn drop(&mut self) {
        // SAFETY: the value is taken once, here, and not used again.
        dispose(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}
