//! The one function that every operation goes through. See Note [Stream ordering].

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use parking_lot::{MappedMutexGuard, MutexGuard};
use smallvec::SmallVec;

use super::history::{Access, History, Uses};
use super::timeline::{Issue, Mark, Point, Timeline};
use super::track::OPERATIONS_AN_EVENT;
use crate::backend::Queue;
use crate::diagnostics::NvtxRange;
use crate::error::{Error, ErrorKind, Result};
use crate::process::entry::Inside;

/// When an operation gets its event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recording {
    /// If another stream or the host asks for it.
    Late,
    /// Before the stream's next operation at the latest. A stream that is waited for first needs none.
    Soon,
    Now,
}

/// What an operation is, apart from its operands and its work.
#[derive(Clone, Copy)]
pub(crate) struct Operation<'a> {
    name: &'a dyn fmt::Display,
    after: Option<&'a Point>,
    recording: Recording,
    is_replay: bool,
    is_among_ranks: bool,
}

impl<'a> Operation<'a> {
    #[inline]
    pub(crate) fn named(name: &'a dyn fmt::Display) -> Self {
        Self {
            name,
            after: None,
            recording: Recording::Late,
            is_replay: false,
            is_among_ranks: false,
        }
    }

    /// It also waits for `point`.
    pub(crate) fn after(self, point: &'a Point) -> Self {
        Self { after: Some(point), ..self }
    }

    #[inline]
    pub(crate) fn recorded(self, recording: Recording) -> Self {
        Self { recording, ..self }
    }

    /// Its operands are not borrowed, so the host may be using them.
    pub(crate) fn replay(self) -> Self {
        Self { is_replay: true, ..self }
    }

    /// It waits for other ranks. It gets an event behind it, and one at the count before its own that
    /// passes when it starts. See Note [Waiting for ranks].
    pub(crate) fn among_ranks(self) -> Self {
        Self { is_among_ranks: true, recording: Recording::Soon, ..self }
    }
}

/// The most operands of an operation that can take the short way.
const MAX_REPEATED: usize = 16;

pub(super) type Locked<'a> = SmallVec<[(&'a History, bool, MutexGuard<'a, Uses>); 6]>;

pub(super) struct Wait<'a> {
    pub(super) point: Point,
    reason: &'static str,
    history: Option<&'a History>,
    mark: Option<Mark>,
}

/// The reason.
impl fmt::Display for Wait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason)?;
        let tag = self.history.and_then(|history| history.tag.as_ref());
        tag.map_or(Ok(()), |tag| f.write_str(" of ").and_then(|()| tag.fmt(f)))
    }
}

impl Timeline {
    /// Queues `work` behind everything that conflicts with `accesses`, and gives the operation's
    /// count. Work that fails or panics still counts, as it may have queued something.
    #[inline(always)]
    pub(crate) fn submit<R>(
        self: &Arc<Self>,
        operation: Operation<'_>,
        accesses: &mut [Access<'_>],
        work: impl FnOnce(&dyn Queue) -> Result<R>,
    ) -> Result<(u64, R)> {
        let mut counts = ArrayVec::new();
        if let Some(issue) = self.repeat(&operation, accesses, &mut counts) {
            let _inside = Inside::begin();
            return Ok((issue.issued, work(issue.open_queue())?));
        }
        drop(counts);
        self.submit_in_full(operation, accesses, work)
    }

    #[inline(never)]
    fn submit_in_full<R>(
        self: &Arc<Self>,
        operation: Operation<'_>,
        accesses: &mut [Access<'_>],
        work: impl FnOnce(&dyn Queue) -> Result<R>,
    ) -> Result<(u64, R)> {
        self.admit(accesses)?;
        if let Some(after) = operation.after {
            self.device.admit(&after.timeline.device, true)?;
            if self.capture().map(Arc::as_ptr) != after.timeline.capture().map(Arc::as_ptr) {
                return Err(Error::capture("a wait cannot lead into or out of a capture"));
            }
        }
        match self.capture() {
            None if self.device.settings.sync => {
                let done = self.order(operation, accesses, work)?;
                self.finish(done.0, operation.name).map(|()| done)
            }
            None => self.order(operation, accesses, work),
            Some(capture) => {
                capture.collect(accesses, |shadows| self.order(operation, shadows, work))
            }
        }
    }

    /// Waits for an operation. A failure loses the device, as callers take it that nothing was queued.
    #[cold]
    fn finish(self: &Arc<Self>, count: u64, name: &dyn fmt::Display) -> Result<()> {
        self.point(count).wait().map_err(|error| {
            log::error!("{self}: operation {count} has failed: {name}");
            self.device.abandon("wait for an operation", &error)
        })
    }

    /// The short way for most operations: if each operand was last used like this by this stream, only
    /// counts change. No history's lock is waited for, so their order does not matter. The driver's own
    /// code fills the instruction cache, which makes every instruction here count.
    #[inline(always)]
    fn repeat<'a>(
        &'a self,
        operation: &Operation<'_>,
        accesses: &[Access<'a>],
        counts: &mut ArrayVec<MappedMutexGuard<'a, u64>, MAX_REPEATED>,
    ) -> Option<MutexGuard<'a, Issue>> {
        let is_plain = operation.after.is_none()
            && !operation.is_replay
            && operation.recording != Recording::Now;
        let is_observed = log::max_level() == log::LevelFilter::Trace || self.device.is_observed();
        if !is_plain || is_observed || self.capture().is_some() || !self.device.health.takes_work()
        {
            return None;
        }
        for Access { history, write, .. } in accesses {
            if !Arc::ptr_eq(&history.device, &self.device) {
                return None;
            }
            counts.try_push(history.try_repeat(self, *write)?).ok()?;
        }
        let mut issue = self.issue.lock();
        issue.queue.as_ref()?;
        self.record_if_due(&mut issue, operation.is_among_ranks).ok()?;
        issue.issued += 1;
        issue.owes_event = operation.recording == Recording::Soon;
        counts.iter_mut().for_each(|count| **count = issue.issued);
        Some(issue)
    }

    /// Checks that the device takes work and that the operands are its own.
    #[inline]
    pub(crate) fn admit(&self, accesses: &[Access<'_>]) -> Result<()> {
        self.device.health.check()?;
        accesses
            .iter()
            .try_for_each(|access| self.device.admit(&access.history.device, access.shared))
    }

    /// An operation without work: the stream only waits for what conflicts.
    pub(crate) fn sequence(
        self: &Arc<Self>,
        operation: Operation<'_>,
        accesses: &mut [Access<'_>],
    ) -> Result<Point> {
        self.submit(operation, accesses, |_| Ok(())).map(|(count, ())| self.point(count))
    }

    /// Like [`submit`](Self::submit), for the last write of memory that has no owner any more. It
    /// works on a released device too.
    pub(crate) fn submit_free(
        self: &Arc<Self>,
        history: &History,
        work: impl FnOnce(&dyn Queue) -> Result<()>,
    ) -> Result<()> {
        self.device.health.check_not_lost()?;
        let mut locked = Locked::new();
        locked.push((history, true, history.lock()));
        let (count, ()) = self.issue(Operation::named(&"free"), &mut locked, work)?;
        self.last_free.fetch_max(count, Relaxed);
        Ok(())
    }

    pub(super) fn order<R>(
        self: &Arc<Self>,
        operation: Operation<'_>,
        accesses: &mut [Access<'_>],
        work: impl FnOnce(&dyn Queue) -> Result<R>,
    ) -> Result<(u64, R)> {
        let mut locked = Locked::new();
        lock(accesses, &mut locked);
        if operation.is_replay {
            wait_for_turn(accesses, &mut locked)?;
        }
        self.issue(operation, &mut locked, work)
    }

    #[inline]
    fn issue<R>(
        self: &Arc<Self>,
        operation: Operation<'_>,
        locked: &mut Locked<'_>,
        work: impl FnOnce(&dyn Queue) -> Result<R>,
    ) -> Result<(u64, R)> {
        let _inside = Inside::begin();
        let mut waits = self.find_waits(&operation, locked)?;
        let mut issue = self.prepare(&operation, locked, &mut waits)?;
        let issue = &mut *issue;
        let queue = issue.queue.as_deref().expect("a closed stream counts no operation");
        let observers = self.device.is_observed().then(|| {
            let name = format!("{:#}", operation.name);
            let span = self.open_span((queue, issue.issued), &name, locked, &waits);
            issue.owes_event |=
                span.is_some() && issue.issued - issue.recorded >= OPERATIONS_AN_EVENT;
            (span, NvtxRange::begin(&name))
        });
        let result = work(queue)?;
        drop(observers);
        // The work is queued either way. Without this event, one is recorded when it is needed.
        if operation.recording == Recording::Now
            && let Err(error) = self.record(issue)
        {
            log::warn!("{self}: no event after {}: {error}", operation.name);
        }
        Ok((issue.issued, result))
    }

    /// What the operation has to wait for: each other stream's latest point, with its event.
    fn find_waits<'a>(
        &self,
        operation: &Operation<'_>,
        locked: &mut Locked<'a>,
    ) -> Result<Vec<Wait<'a>>> {
        let mut waits = Vec::new();
        let mut need = |point: &Point, reason, history| {
            if !point.has_passed() {
                waits.push(Wait { point: point.clone(), reason, history, mark: None });
            }
        };
        if let Some(point) = operation.after.filter(|point| point.timeline.id != self.id) {
            need(point, "an explicit wait", None);
        }
        for (history, write, uses) in locked.iter_mut() {
            uses.conflicts(self, *write, |point, reason| need(point, reason, Some(*history)));
        }
        if !waits.is_empty() {
            find_events(&mut waits)?;
        }
        Ok(waits)
    }

    /// Inserts the waits that the stream has not made yet, and leaves those in `waits`. Then counts the
    /// operation and enters it in the histories.
    fn prepare(
        self: &Arc<Self>,
        operation: &Operation<'_>,
        locked: &mut Locked<'_>,
        waits: &mut Vec<Wait<'_>>,
    ) -> Result<MutexGuard<'_, Issue>> {
        let mut issue = self.issue.lock();
        if issue.queue.is_none() {
            return Err(self.closed_error());
        }
        waits.retain(|wait| wait.mark.is_some() && !issue.has_awaited(&wait.point));
        let meets_ranks = |wait: &Wait<'_>| wait.point.timeline.commons.meets_ranks.load(Relaxed);
        let awaits_ranks = operation.is_among_ranks || waits.iter().any(meets_ranks);
        if awaits_ranks {
            self.commons.meets_ranks.store(true, Relaxed);
        }
        self.record_if_due(&mut issue, awaits_ranks)?;
        waits.iter().try_for_each(|wait| self.insert_wait(&mut issue, wait))?;
        if operation.is_among_ranks && !waits.is_empty() {
            issue.issued += 1;
            self.record(&mut issue)?;
        }
        issue.issued += 1;
        log::trace!("{self}: operation {}: {}", issue.issued, operation.name);
        issue.owes_event = operation.recording != Recording::Late;
        for (history, write, uses) in locked.iter_mut() {
            history.note_stream(self);
            issue.owes_event |= uses.enter(self, issue.issued, *write);
        }
        Ok(issue)
    }

    /// Puts an event between the last operation and the next, if either asks for it.
    #[inline(always)]
    fn record_if_due(&self, issue: &mut Issue, awaits_ranks: bool) -> Result<()> {
        let is_due = issue.owes_event || (awaits_ranks && issue.recorded < issue.issued);
        if is_due && !self.has_passed(issue.issued) { self.record(issue).map(drop) } else { Ok(()) }
    }

    fn insert_wait(&self, issue: &mut Issue, wait: &Wait<'_>) -> Result<()> {
        let Some(mark) = &wait.mark else { return Ok(()) };
        issue.open_queue().wait(mark.event.signal())?;
        issue.note_awaited(wait.point.timeline.id, mark.count);
        self.commons.waits.fetch_add(1, Relaxed);
        log::trace!("{self}: waits for {}: {wait}", wait.point);
        Ok(())
    }
}

/// Keeps each stream's latest point, and gets its event.
fn find_events(waits: &mut Vec<Wait<'_>>) -> Result<()> {
    waits.sort_by_key(|wait| (wait.point.timeline.id, std::cmp::Reverse(wait.point.count)));
    waits.dedup_by_key(|wait| wait.point.timeline.id);
    for wait in waits {
        wait.mark = wait.point.timeline.mark(wait.point.count)?;
    }
    Ok(())
}

/// Locks each history once; where one is named twice, a write wins. See Note [Lock order].
fn lock<'a>(accesses: &mut [Access<'a>], locked: &mut Locked<'a>) {
    accesses.sort_unstable_by_key(|access| std::ptr::from_ref(access.history));
    for access in accesses {
        match locked.last_mut() {
            Some((last, write, _)) if std::ptr::eq(*last, access.history) => *write |= access.write,
            _ => locked.push((access.history, access.write, access.history.lock())),
        }
    }
}

/// Keeps a replay out of the middle of a copy, and away from memory that the host is using.
fn wait_for_turn<'a>(accesses: &mut [Access<'a>], locked: &mut Locked<'a>) -> Result<()> {
    let mut turn: Option<(&History, MutexGuard<'_, ()>)> = None;
    loop {
        let is_ours = |history| turn.as_ref().is_some_and(|turn| std::ptr::eq(turn.0, history));
        let mut histories = locked.iter().map(|&(history, ..)| history);
        let Some(busy) = histories.find(|&history| history.turn.is_locked() && !is_ours(history))
        else {
            break;
        };
        locked.clear();
        drop(turn.take());
        turn = Some((busy, busy.turn.lock()));
        lock(accesses, locked);
    }
    if locked.iter().any(|(history, ..)| history.has_host_access()) {
        let reason = "the host holds a guard on a pinned buffer of this graph: drop it first";
        return Err(ErrorKind::InUse { reason }.into());
    }
    Ok(())
}
