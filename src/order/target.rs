//! The one function that every operation goes through, and the checks that come before it.

use std::fmt;
use std::sync::Arc;

use super::capture::Capture;
use super::operation::Operation;
use super::resource::Access;
use super::used::Used;
use super::zeroing::FirstWrites;
use super::{submit, uncaptured};
use crate::backend::{RawStream, Route};
use crate::context::{Point, Timeline};
use crate::error::{Error, Result};
use crate::process::entry;

/// Where an operation goes: a stream, and the capture that it is a branch of.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) timeline: &'a Arc<Timeline>,
    pub(crate) capture: Option<&'a Capture>,
    /// Whether the user chose the stream, and so may have meant another one.
    is_chosen: bool,
}

impl<'a> Target<'a> {
    /// For the work that a user asks of a stream.
    #[inline]
    pub(crate) fn user(timeline: &'a Arc<Timeline>, capture: Option<&'a Capture>) -> Self {
        Self { timeline, capture, is_chosen: true }
    }

    /// For the library's own work, on a stream that is not capturing.
    #[inline]
    pub(crate) fn internal(timeline: &'a Arc<Timeline>) -> Self {
        Self { timeline, capture: None, is_chosen: false }
    }

    /// Refuses what [`submit`](Self::submit) would, for a call that has more to do before that.
    #[inline(always)]
    pub(crate) fn check(self, accesses: &[Access<'_>]) -> Result<()> {
        self.check_operands(accesses).map(drop)
    }

    /// Gives the user's call if it is bypassing a capture.
    #[inline(always)]
    fn check_operands(self, accesses: &[Access<'_>]) -> Result<Option<entry::Call>> {
        let context = &self.timeline.context;
        context.health.check()?;
        for access in accesses {
            context.check_owner(&access.resource.context, access.is_shared)?;
        }
        match entry::noted_call() {
            Some(call) if self.is_chosen && self.capture.is_none() => {
                uncaptured::check_work(accesses).map(|()| Some(call))
            }
            _ => Ok(None),
        }
    }

    /// Queues `work` behind everything that conflicts with `accesses`, and gives the operation's
    /// count. Work that fails or panics still counts, as it may have queued something.
    #[inline(always)]
    pub(crate) fn submit<R>(
        self,
        operation: Operation<'_>,
        accesses: &[Access<'_>],
        work: impl FnOnce(&dyn RawStream) -> Result<R>,
    ) -> Result<(u64, R)> {
        let uncaptured_call = self.check_operands(accesses)?;
        let done = self.order(&operation, accesses, work)?;
        if let Some(call) = uncaptured_call {
            uncaptured::note_work(call, self.timeline, accesses);
        }
        Ok(done)
    }

    /// The bytes of `access` are those of a new buffer, which has no other user. Nothing has written them.
    #[inline]
    pub(crate) fn allocated(self, access: &Access<'_>) {
        access.resource.unwritten.set(access.bytes.clone());
        if let Some(capture) = self.capture {
            capture.allocated(access);
        }
    }

    /// An operation without work: the stream only waits for what conflicts.
    pub(crate) fn wait_for_conflicts(
        self,
        operation: Operation<'_>,
        accesses: &[Access<'_>],
    ) -> Result<Point> {
        self.check(accesses)?;
        let operation = Operation { is_marker: true, ..operation };
        self.order(&operation, accesses, |_| Ok(())).map(|(count, ())| self.timeline.point(count))
    }

    #[inline(always)]
    fn order<R>(
        self,
        operation: &Operation<'_>,
        accesses: &[Access<'_>],
        work: impl FnOnce(&dyn RawStream) -> Result<R>,
    ) -> Result<(u64, R)> {
        if let Some(point) = operation.after {
            self.check_wait(&point.timeline)?;
        }
        if let Some(capture) = self.capture {
            return capture.order(self.timeline, operation, accesses, work);
        }
        let mut first_writes = None;
        if accesses.iter().any(|access| access.resource.unwritten.is_any()) {
            first_writes = Some(FirstWrites::prepare(self.timeline, accesses)?);
        }
        let done = submit::order(self.timeline, operation, accesses, work)?;
        if let Some(mut first_writes) = first_writes {
            first_writes.finish();
        }
        if self.timeline.context.settings.sync && !self.timeline.is_capturing() {
            finish(&self.timeline.point(done.0), operation.name)?;
        }
        Ok(done)
    }

    fn check_wait(self, other: &Timeline) -> Result<()> {
        self.timeline.context.check_owner(&other.context, true)?;
        match (self.timeline.is_capturing() || other.is_capturing())
            && self.timeline.role != other.role
        {
            true => Err(Error::capture("a wait cannot lead into or out of a capture")),
            false => Ok(()),
        }
    }

    /// Whether the capture has written the resource so far, or has to fill it first. Its replays start after
    /// all earlier work.
    pub(crate) fn has_captured_write(self, access: &Access<'_>) -> bool {
        let is_written = |used: &Used| !(used.written.is_empty() && used.unwritten.is_empty());
        self.capture.and_then(|capture| capture.inspect(access.resource, is_written)) == Some(true)
    }

    /// Whether, outside a capture, the resource has a write that is not known to be done. Foreign
    /// memory may always have one.
    pub(crate) fn has_pending_write(self, access: &Access<'_>) -> bool {
        let resource = access.resource;
        resource.is_foreign
            || (self.capture.is_none() && !resource.history.pending(false).is_empty())
    }

    /// Counts a copy that was queued, or keeps one that was captured for each replay to count.
    #[inline]
    pub(crate) fn count_copy(self, route: Route, bytes: u64) {
        let live = &self.timeline.context.counters.copied;
        self.capture.map_or(live, |capture| &capture.copied).add(route, bytes);
    }
}

/// Waits for an operation. A failure loses the device, as callers take it that nothing was queued.
#[cold]
fn finish(end: &Point, name: &dyn fmt::Display) -> Result<()> {
    end.wait().map_err(|error| {
        log::error!("{end} has failed: {name}");
        let lost =
            end.timeline.context.health.lose_by(&format!("could not wait for {name}: "), error);
        end.drain();
        lost
    })
}
