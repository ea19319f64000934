//! The one function that every operation goes through. See Note [Stream ordering].

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use parking_lot::{MappedMutexGuard, MutexGuard};
use smallvec::SmallVec;

use super::history::{Access, History, Uses};
use super::operation::{EventTiming, Operation};
use super::wait::Wait;
use crate::backend::RawStream;
use crate::context::point::Point;
use crate::context::timeline::{Issue, Timeline};
use crate::error::{Error, Result};
use crate::process::entry::Inside;
use crate::trace::NvtxRange;
use crate::trace::track::OPERATIONS_AN_EVENT;

/// The most operands of an operation that can take the short way.
const MAX_REPEATED: usize = 16;

pub(crate) type Locked<'a> = SmallVec<[(&'a History, bool, MutexGuard<'a, Uses>); 6]>;

impl Timeline {
    /// Queues `work` behind everything that conflicts with `accesses`, and gives the operation's
    /// count. Work that fails or panics still counts, as it may have queued something.
    #[inline(always)]
    pub(crate) fn submit<R>(
        self: &Arc<Self>,
        operation: Operation<'_>,
        accesses: &mut [Access<'_>],
        work: impl FnOnce(&dyn RawStream) -> Result<R>,
    ) -> Result<(u64, R)> {
        let mut counts = ArrayVec::new();
        if let Some(issue) = self.repeat(&operation, accesses, &mut counts) {
            let _inside = Inside::begin();
            return Ok((issue.issued, work(issue.open_stream())?));
        }
        drop(counts);
        self.submit_in_full(operation, accesses, work)
    }

    #[inline(never)]
    fn submit_in_full<R>(
        self: &Arc<Self>,
        operation: Operation<'_>,
        accesses: &mut [Access<'_>],
        work: impl FnOnce(&dyn RawStream) -> Result<R>,
    ) -> Result<(u64, R)> {
        self.check_operands(accesses)?;
        if let Some(after) = operation.after {
            self.context.check_owner(&after.timeline.context, true)?;
            if self.capture().map(Arc::as_ptr) != after.timeline.capture().map(Arc::as_ptr) {
                return Err(Error::capture("a wait cannot lead into or out of a capture"));
            }
        }
        match self.capture() {
            None if self.context.settings.sync => {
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
        let end = self.point(count);
        end.wait().map_err(|error| {
            log::error!("{end} has failed: {name}");
            let lost = self.context.health.lose(format!("could not wait for {name}: {error}"));
            end.drain();
            lost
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
            && operation.timing != EventTiming::Now;
        let is_observed = log::max_level() == log::LevelFilter::Trace || self.context.is_observed();
        if !is_plain
            || is_observed
            || self.capture().is_some()
            || self.context.health.check().is_err()
        {
            return None;
        }
        for Access { history, write, .. } in accesses {
            if !Arc::ptr_eq(&history.context, &self.context) {
                return None;
            }
            counts.try_push(history.try_repeat(self, *write)?).ok()?;
        }
        let mut issue = self.issue.lock();
        issue.raw.as_ref()?;
        self.record_if_due(&mut issue, operation.among_ranks.is_some()).ok()?;
        issue.issued += 1;
        operation.among_ranks.inspect(|count| count.set(issue.issued));
        issue.owes_event = operation.timing == EventTiming::Soon;
        counts.iter_mut().for_each(|count| **count = issue.issued);
        Some(issue)
    }

    /// Checks that the device takes work and that the operands are its own.
    #[inline]
    pub(crate) fn check_operands(&self, accesses: &[Access<'_>]) -> Result<()> {
        self.context.health.check()?;
        accesses
            .iter()
            .try_for_each(|access| self.context.check_owner(&access.history.context, access.shared))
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
    /// works on a released or lost device too.
    pub(crate) fn submit_free(
        self: &Arc<Self>,
        history: &History,
        work: impl FnOnce(&dyn RawStream) -> Result<()>,
    ) -> Result<()> {
        let mut locked = Locked::new();
        locked.push((history, true, history.lock()));
        let (count, ()) = self.issue(Operation::named(&"free"), &mut locked, work)?;
        self.last_free.fetch_max(count, Relaxed);
        Ok(())
    }

    pub(crate) fn order<R>(
        self: &Arc<Self>,
        operation: Operation<'_>,
        accesses: &mut [Access<'_>],
        work: impl FnOnce(&dyn RawStream) -> Result<R>,
    ) -> Result<(u64, R)> {
        let mut locked = Locked::new();
        lock(accesses, &mut locked);
        if operation.is_replay {
            wait_for_copies(accesses, &mut locked)?;
        }
        self.issue(operation, &mut locked, work)
    }

    #[inline]
    fn issue<R>(
        self: &Arc<Self>,
        operation: Operation<'_>,
        locked: &mut Locked<'_>,
        work: impl FnOnce(&dyn RawStream) -> Result<R>,
    ) -> Result<(u64, R)> {
        let _inside = Inside::begin();
        let mut waits = self.find_waits(&operation, locked)?;
        let mut issue = self.prepare(&operation, locked, &mut waits)?;
        let issue = &mut *issue;
        let raw = issue.raw.as_deref().expect("a closed stream counts no operation");
        let observers = self.context.is_observed().then(|| {
            let name = format!("{:#}", operation.name);
            let span = self.open_span((raw, issue.issued), &name, locked, &waits);
            issue.owes_event |=
                span.is_some() && issue.issued - issue.recorded >= OPERATIONS_AN_EVENT;
            (span, NvtxRange::begin(&name))
        });
        let result = work(raw)?;
        drop(observers);
        // The work is queued either way. Without this event, one is recorded when it is needed.
        if operation.timing == EventTiming::Now
            && let Err(error) = self.record(issue)
        {
            log::warn!("{self}: no event after {}: {error}", operation.name);
        }
        Ok((issue.issued, result))
    }

    /// Inserts the waits, counts the operation and enters it in the histories.
    fn prepare(
        self: &Arc<Self>,
        operation: &Operation<'_>,
        locked: &mut Locked<'_>,
        waits: &mut Vec<Wait<'_>>,
    ) -> Result<MutexGuard<'_, Issue>> {
        let mut issue = self.issue.lock();
        if issue.raw.is_none() {
            return Err(self.closed_error());
        }
        self.insert_waits(&mut issue, waits, operation.among_ranks.is_some())?;
        issue.issued += 1;
        operation.among_ranks.inspect(|count| count.set(issue.issued));
        log::trace!("{self}: operation {}: {}", issue.issued, operation.name);
        issue.owes_event = operation.timing != EventTiming::Late;
        for (history, write, uses) in locked.iter_mut() {
            history.note_stream(self);
            issue.owes_event |= uses.enter(self, issue.issued, *write);
        }
        Ok(issue)
    }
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
fn wait_for_copies<'a>(accesses: &mut [Access<'a>], locked: &mut Locked<'a>) -> Result<()> {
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
        return Err(Error::in_use(reason));
    }
    Ok(())
}
