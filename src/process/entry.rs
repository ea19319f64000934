//! The way into the library, for calls and for drops.
//!
//! # Note [Re-entry]
//!
//! Users' code runs in places where the library must not be entered: `run` holds a stream's lock, and
//! a callback is on a thread that may not call the driver. Such code runs under [`Inside`]. There a
//! call is refused, and a drop is [deferred](super::deferred).
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::panic::Location;

use super::deferred::{self, Blocking};
use super::life;
use crate::error::{ErrorKind, Result};

/// A public function's name, and where it was called.
pub(crate) type Call = (&'static str, &'static Location<'static>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Outside,
    /// Outside, and each call is noted for [`noted_call`].
    Noting,
    Inside,
}

thread_local! {
    static MODE: Cell<Mode> = const { Cell::new(Mode::Outside) };
    static IS_DROPPING: Cell<bool> = const { Cell::new(false) };
    static LAST_CALL: Cell<Option<Call>> = const { Cell::new(None) };
}

/// Runs the body of the public function `call`, if the library may be entered here.
#[inline]
#[track_caller]
pub(crate) fn api<R>(call: &'static str, body: impl FnOnce() -> Result<R>) -> Result<R> {
    query((call, Location::caller()), || {
        deferred::run();
        let result = body();
        deferred::run();
        result
    })
}

/// Like [`api`], for a call that must never block. It leaves deferred drops to others.
#[inline(always)]
pub(crate) fn query<R>(call: Call, body: impl FnOnce() -> Result<R>) -> Result<R> {
    #[cold]
    fn note(call: Call) -> Result<()> {
        LAST_CALL.set(Some(call));
        if MODE.get() == Mode::Inside { Err(ErrorKind::Reentered.into()) } else { Ok(()) }
    }
    let enter = || {
        life::check()?;
        if MODE.get() != Mode::Outside {
            note(call)?;
        }
        body()
    };
    enter().map_err(|error| error.at(call.0, call.1))
}

/// Puts `call` and the caller's place on the error of a body that touches no lock or device.
#[inline]
#[track_caller]
pub(crate) fn named<R>(call: &'static str, body: impl FnOnce() -> Result<R>) -> Result<R> {
    let place = Location::caller();
    body().map_err(|error| error.at(call, place))
}

/// Drops `value` now where that is allowed, later where not, and never after `fork` or `exit`.
#[inline]
pub(crate) fn dispose<T: Send + 'static>(value: T, blocking: impl FnOnce(&T) -> Blocking) {
    if !life::is_running() {
        mem::forget(value);
    } else if MODE.get() == Mode::Inside {
        deferred::push(blocking(&value), Box::new(value));
    }
}

/// Marks this thread as being in a drop, which may be any thread's and must leave no trace on it.
pub(crate) struct Dropping(bool);

impl Dropping {
    #[inline]
    pub(crate) fn begin() -> Self {
        Self(IS_DROPPING.replace(true))
    }
}

impl Drop for Dropping {
    #[inline]
    fn drop(&mut self) {
        IS_DROPPING.replace(self.0);
    }
}

#[cfg_attr(not(feature = "_gpu"), allow(dead_code))]
pub(crate) fn is_dropping() -> bool {
    IS_DROPPING.get()
}

/// Sets this thread's mode until it is dropped.
struct ModeGuard(Mode);

impl Drop for ModeGuard {
    #[inline]
    fn drop(&mut self) {
        // `set` is not inlined.
        MODE.replace(self.0);
    }
}

/// Marks this thread as running users' code. See Note [Re-entry].
pub(crate) struct Inside(#[allow(dead_code)] ModeGuard);

impl Inside {
    #[inline]
    pub(crate) fn begin() -> Self {
        Self(ModeGuard(MODE.replace(Mode::Inside)))
    }
}

/// Sets whether [`noted_call`] tells which public function this thread is in, unless it is [`Inside`].
pub(crate) fn set_noting(is_noting: bool) {
    if MODE.get() != Mode::Inside {
        MODE.set(if is_noting { Mode::Noting } else { Mode::Outside });
    }
}

#[inline]
pub(crate) fn noted_call() -> Option<Call> {
    if MODE.get() == Mode::Noting { LAST_CALL.get() } else { None }
}

/// Runs users' code under [`Inside`], and turns a panic into its message.
pub(crate) fn contain<R>(body: impl FnOnce() -> R) -> Result<R, String> {
    let _inside = Inside::begin();
    super::catch(body)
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
        let _dropping = Dropping::begin();
        // SAFETY: the value is taken once, here, and not used again.
        dispose(unsafe { ManuallyDrop::take(&mut self.0) }, |_| Blocking::Maybe);
    }
}
