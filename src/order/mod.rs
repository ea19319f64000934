//! Automatic ordering between streams.
//!
//! # Note [Stream ordering]
//!
//! Each stream has a [`Timeline`] that counts its operations, so a [`Point`] names a moment on it.
//! Each block of memory has a [`History`]: its last write, and each stream's last read since. Every
//! operation goes through [`Timeline::submit`], which makes the stream wait for the points that
//! conflict with it. Work that stays on one stream costs no event.
//!
//! An event is recorded for a point when another stream first needs it. Such a late event also covers
//! whatever was queued in between, which costs overlap. So one is recorded right behind a copy, and
//! behind work on a block that has lately crossed streams.
//!
//! # Note [Waiting for ranks]
//!
//! A collective waits for other ranks, and so does a stream that waits for one. A late event behind
//! either could wait for the very rank that needs it. So once a device has had a collective, or has
//! waited for one that had, an event is recorded before each collective and each wait, and none is
//! let go before it has passed. An aborted collective ends like one that is done, so a device that
//! has waited for such a device is lost with it.
//!
//! # Note [Lock order]
//!
//! A capture; the histories, by address; each other stream in turn, to get its event; the own stream,
//! to wait, enqueue and count in one step. Never two streams at once, and none of these while we wait
//! for the device. A stream's events, and the pools and caches, have leaf locks of their own.

pub(crate) mod capture;
pub(crate) mod history;
pub(crate) mod operation;
pub(crate) mod submit;
pub(crate) mod wait;

pub(crate) use crate::context::point::{Point, count_done};
pub(crate) use crate::context::registry::Registry;
pub(crate) use crate::context::timeline::{Role, Timeline};
pub(crate) use crate::context::watch::Watch;
pub(crate) use capture::{Capture, Captured};
pub(crate) use history::{Access, History, Resource};
pub(crate) use operation::{EventTiming, Operation};
