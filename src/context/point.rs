//! A moment on a stream, and the ways to wait for it.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use smallvec::SmallVec;

use super::timeline::{Found, Timeline};
use crate::error::Result;

/// The moment at which a stream has finished its first `count` operations.
#[derive(Clone)]
pub(crate) struct Point {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) count: u64,
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "operation {} of ", self.count).and_then(|()| self.timeline.fmt(f))
    }
}

pub(crate) type Points = SmallVec<[Point; 2]>;

/// Keeps only the latest point of each stream.
#[inline]
pub(crate) fn keep_latest(points: &mut Points) {
    if points.len() < 2 {
        return;
    }
    points.sort_unstable_by_key(|point| (point.timeline.id, Reverse(point.count)));
    points.dedup_by_key(|point| point.timeline.id);
}

impl Timeline {
    pub(crate) fn point(self: &Arc<Self>, count: u64) -> Point {
        Point { timeline: self.clone(), count }
    }

    /// The end of the operations that are queued, without one that is being queued.
    pub(crate) fn end(self: &Arc<Self>) -> Point {
        self.point(self.submitted.load(Acquire))
    }
}

impl Point {
    /// Whether the point is known to have passed, without asking the device.
    #[inline]
    pub(crate) fn has_passed(&self) -> bool {
        self.timeline.has_passed(self.count)
    }

    #[inline]
    pub(crate) fn is_on(&self, timeline: &Timeline) -> bool {
        std::ptr::eq(&*self.timeline, timeline)
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.timeline.context.health.is_lost()
    }

    /// [Drains](Self::drain) the point if its device is lost, and tells whether it is. Such a point never
    /// passes, and a stream that waited for it would be lost too.
    pub(crate) fn drain_if_lost(&self) -> bool {
        let is_lost = self.is_lost();
        if is_lost {
            self.drain();
        }
        is_lost
    }

    /// Whether the host may ask about the point, and has to.
    fn is_open(&self) -> Result<bool> {
        self.timeline.refuse_host_wait()?;
        if self.has_passed() {
            return Ok(false);
        }
        self.timeline.context.health.check_not_lost().map(|()| true)
    }

    /// Asks the device, without waiting for it or for another thread.
    pub(crate) fn is_done(&self) -> Result<bool> {
        if !self.is_open()? {
            return Ok(true);
        }
        match self.timeline.try_event_for(self.count)? {
            Found::Event(recorded) if recorded.event.is_done()? => {
                self.timeline.advance(recorded.count).map(|()| true)
            }
            found => Ok(matches!(found, Found::Passed)),
        }
    }

    /// Whether the work before the point touches no memory any more, even if its device is lost. Unlike
    /// [`is_done`](Self::is_done), the first call already finds a stream that has finished.
    pub(crate) fn is_over(&self) -> Result<bool> {
        if self.drain_if_lost() {
            return Ok(true);
        }
        // A closed stream cannot be asked, and has its last event.
        let is_idle = || !self.timeline.is_foreign() && self.timeline.is_idle().unwrap_or(false);
        Ok(self.has_passed() || is_idle() || self.is_done()?)
    }

    pub(crate) fn wait(&self) -> Result<()> {
        if self.is_open()?
            && let Some(count) = self.wait_for_event()?
        {
            self.timeline.advance(count)?;
        }
        Ok(())
    }

    /// Like [`wait`](Self::wait), for memory that is being let go: whatever fails, the work before the
    /// point touches no memory once this returns. On a lost device the point has not passed even then,
    /// as that work may have been cut short.
    pub(crate) fn drain(&self) {
        match self.wait_for_event() {
            Ok(count) => _ = count.map(|count| self.timeline.advance(count)),
            Err(error) => {
                self.timeline
                    .context
                    .give_up("wait for work on memory that is being let go", &error);
            }
        }
    }

    /// Gives the count of the event that it has waited for, if there was one.
    fn wait_for_event(&self) -> Result<Option<u64>> {
        let recorded = self.timeline.event_for(self.count)?;
        recorded.map(|recorded| recorded.event.synchronize().map(|()| recorded.count)).transpose()
    }

    /// Asks for an event now, so that waiting for the point will not wait for later work. A failure
    /// shows again when the point is waited for.
    pub(crate) fn request_event(&self) {
        _ = self.timeline.try_event_for(self.count);
    }
}

/// Finds by halving how many of `items` are done, where they finish in their order.
pub(crate) fn count_done<T>(items: &[T], is_done: impl Fn(&T) -> Result<bool>) -> Result<usize> {
    let mut failure = Ok(());
    let count = items.partition_point(|item| {
        is_done(item).unwrap_or_else(|error| {
            failure = Err(error);
            false
        })
    });
    failure.map(|()| count)
}
