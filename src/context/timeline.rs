//! A stream's count of operations, its events, and how far it is known to have got.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use super::copied::CopiedBytes;
use super::event::{EventPool, SharedEvent};
use super::point::Point;
use crate::backend::{RawStream, Route};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::order::capture::Capture;
use crate::trace::Label;
use crate::trace::track::Track;

/// Each time that this many more events are held, those that have passed are given back.
const SWEEP_MARKS: usize = 32;
/// Beyond this many the oldest event is let go, and the next one stands in for it.
const MAX_MARKS: usize = 1024;

#[derive(Clone)]
pub(crate) enum Role {
    /// A stream that the user holds.
    User,
    /// One of ours, for blocking copies or frees.
    Private,
    /// Records instead of running, so its events can be waited for only by its own capture.
    Capturing(Arc<Capture>),
}

/// What the timelines of one device share.
#[derive(Default)]
pub(crate) struct Commons {
    pub(crate) events: EventPool,
    pub(crate) waits: AtomicU64,
    pub(crate) copied: CopiedBytes,
    /// See Note [Waiting for ranks].
    pub(crate) meets_ranks: AtomicBool,
}

/// Aligned so that two streams never share a cache line.
#[repr(align(128))]
pub(crate) struct Timeline {
    /// Ours, as the driver reuses its handles.
    pub(crate) id: u64,
    pub(crate) context: Arc<Context>,
    pub(crate) role: Role,
    pub(crate) label: Label,
    /// The last operation that freed memory.
    pub(crate) last_free: AtomicU64,
    pub(crate) commons: Arc<Commons>,
    pub(crate) issue: Mutex<Issue>,
    marks: Mutex<VecDeque<RecordedEvent>>,
    completed: AtomicU64,
    pub(crate) track: Track,
}

pub(crate) struct Issue {
    /// `None` once the stream is closed.
    pub(crate) raw: Option<Arc<dyn RawStream>>,
    pub(crate) issued: u64,
    /// The count at the last event.
    pub(crate) recorded: u64,
    /// Whether the last operation is to have an event behind it before the next is queued.
    pub(crate) owes_event: bool,
    /// Streams and counts that were waited for, latest first. Forgetting one only repeats a wait.
    awaited: [(u64, u64); 8],
}

impl Issue {
    /// For an operation that has been counted under this lock.
    #[inline]
    pub(crate) fn open_stream(&self) -> &dyn RawStream {
        self.raw.as_deref().expect("a closed stream counts no operation")
    }

    pub(crate) fn has_awaited(&self, point: &Point) -> bool {
        self.awaited.iter().any(|&(id, count)| id == point.timeline.id && count >= point.count)
    }

    pub(crate) fn note_awaited(&mut self, id: u64, count: u64) {
        let slot = self.awaited.iter().position(|known| known.0 == id);
        let last = slot.unwrap_or(self.awaited.len() - 1);
        self.awaited[..=last].rotate_right(1);
        self.awaited[0] = (id, count);
    }
}

/// An event recorded behind the first `count` operations.
#[derive(Clone)]
pub(crate) struct RecordedEvent {
    pub(crate) count: u64,
    pub(crate) event: SharedEvent,
}

impl Timeline {
    pub(crate) fn new(
        context: Arc<Context>,
        commons: Arc<Commons>,
        raw: Arc<dyn RawStream>,
        role: Role,
    ) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Arc::new(Self {
            id: NEXT.fetch_add(1, Relaxed),
            context,
            role,
            label: Label::default(),
            last_free: AtomicU64::new(0),
            commons,
            issue: Mutex::new(Issue {
                raw: Some(raw),
                issued: 0,
                recorded: 0,
                owes_event: false,
                awaited: Default::default(),
            }),
            marks: Mutex::default(),
            completed: AtomicU64::new(0),
            track: Track::default(),
        })
    }

    #[inline]
    pub(crate) fn capture(&self) -> Option<&Arc<Capture>> {
        match &self.role {
            Role::Capturing(capture) => Some(capture),
            _ => None,
        }
    }

    /// Counts a copy that was queued, or keeps one that was captured for each replay to count.
    #[inline]
    pub(crate) fn count_copy(&self, route: Route, bytes: u64) {
        self.capture().map_or(&self.commons.copied, |capture| &capture.copied).add(route, bytes);
    }

    /// Fails with `reason` on a capturing stream.
    #[inline]
    pub(crate) fn refuse_capture(&self, reason: &'static str) -> Result<()> {
        self.capture().map_or(Ok(()), |_| Err(Error::capture(reason)))
    }

    pub(crate) fn refuse_host_wait(&self) -> Result<()> {
        self.refuse_capture("the host cannot wait for or query work that is only being recorded")
    }

    pub(crate) fn point(self: &Arc<Self>, count: u64) -> Point {
        Point { timeline: self.clone(), count }
    }

    /// The end of the operations issued so far.
    pub(crate) fn end(self: &Arc<Self>) -> Point {
        self.point(self.issue.lock().issued)
    }

    #[inline]
    pub(crate) fn has_passed(&self, count: u64) -> bool {
        self.completed.load(Acquire) >= count
    }

    #[cold]
    pub(crate) fn closed_error(&self) -> Error {
        self.context.health.check().err().unwrap_or_else(|| Error::capture("it has ended"))
    }

    /// The stream, and how many operations it has had.
    #[inline]
    pub(crate) fn raw(&self) -> Result<(Arc<dyn RawStream>, u64)> {
        self.share_stream(&self.issue.lock())
    }

    #[inline]
    fn share_stream(&self, issue: &Issue) -> Result<(Arc<dyn RawStream>, u64)> {
        Ok((issue.raw.clone().ok_or_else(|| self.closed_error())?, issue.issued))
    }

    /// Waits for all work on the stream, also that which others queued through its raw handle.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.refuse_host_wait()?;
        let (raw, issued) = self.raw()?;
        raw.synchronize()?;
        self.advance(issued)
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        self.refuse_host_wait()?;
        // Whoever holds the lock for this long is queueing work.
        let Some(issue) = self.issue.try_lock_for(Duration::from_millis(10)) else {
            return Ok(false);
        };
        let (raw, issued) = self.share_stream(&issue)?;
        drop(issue);
        let is_idle = raw.is_idle()?;
        if is_idle {
            self.advance(issued)?;
        }
        Ok(is_idle)
    }

    /// Notes that the device has passed `count`. A lost one may have cut that work short.
    #[inline]
    pub(crate) fn advance(&self, count: u64) -> Result<()> {
        self.context.health.check_not_lost()?;
        self.write_spans(count);
        let mut marks = self.marks.lock();
        self.completed.fetch_max(count, Release);
        if marks.front().is_some_and(|mark| mark.count <= count) {
            let passed = marks.partition_point(|mark| mark.count <= count);
            self.commons.events.give_back(marks.drain(..passed).map(|mark| mark.event));
        }
        Ok(())
    }

    /// Puts an event between the last operation and the next, if either asks for it.
    #[inline(always)]
    pub(crate) fn record_if_due(&self, issue: &mut Issue, awaits_ranks: bool) -> Result<()> {
        let is_due = issue.owes_event || (awaits_ranks && issue.recorded < issue.issued);
        if is_due && !self.has_passed(issue.issued) { self.record(issue) } else { Ok(()) }
    }

    /// Records an event behind everything issued.
    #[cold]
    pub(crate) fn record(&self, issue: &mut Issue) -> Result<()> {
        let raw = issue.raw.as_ref().ok_or_else(|| self.closed_error())?;
        let events = &self.commons.events;
        let event = events.take(&*self.context.driver)?;
        if let Err(error) = raw.record(&*event) {
            events.give_back([event]);
            return Err(error);
        }
        (issue.recorded, issue.owes_event) = (issue.issued, false);
        let mut marks = self.marks.lock();
        if marks.len() >= MAX_MARKS && !self.commons.meets_ranks.load(Relaxed) {
            events.give_back(marks.pop_front().map(|mark| mark.event));
        }
        marks.push_back(RecordedEvent { count: issue.issued, event });
        let is_due = marks.len().is_multiple_of(SWEEP_MARKS) && self.capture().is_none();
        let older = is_due.then(|| marks[marks.len() / 2].clone());
        drop(marks);
        // A failed query only leaves events held; whoever needs its answer asks again.
        if let Some(older) = older.filter(|older| older.event.is_done().unwrap_or(false)) {
            _ = self.advance(older.count);
        }
        Ok(())
    }

    /// The first event at or behind `count`, recorded now if need be. `None` if `count` has passed.
    pub(crate) fn mark(&self, count: u64) -> Result<Option<RecordedEvent>> {
        let existing = || {
            let marks = self.marks.lock();
            let found = marks.get(marks.partition_point(|mark| mark.count < count)).cloned();
            if self.has_passed(count) { Some(None) } else { found.map(Some) }
        };
        if let Some(mark) = existing() {
            return Ok(mark);
        }
        let mut issue = self.issue.lock();
        if let Some(mark) = existing() {
            return Ok(mark);
        }
        self.record(&mut issue)?;
        Ok(existing().flatten())
    }

    /// Takes no more work and gives the stream back, leaving a final event.
    pub(crate) fn close(&self) {
        let mut issue = self.issue.lock();
        if issue.raw.is_some() && self.capture().is_none() {
            // One more operation stands for what was queued through the raw handle.
            issue.issued += 1;
            if let Err(error) = self.record(&mut issue) {
                self.context.abandon("close a stream", &error);
            }
        }
        let raw = issue.raw.take();
        drop(issue);
        drop(raw);
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        self.commons.events.give_back(self.marks.get_mut().drain(..).map(|mark| mark.event));
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = match self.role {
            Role::User => "",
            Role::Private => "private ",
            Role::Capturing(_) => "capturing ",
        };
        write!(f, "{role}stream {}", self.id).and_then(|()| self.label.fmt(f))
    }
}
