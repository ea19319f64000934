//! A moment on a stream, and the ways to wait for it.

use std::fmt;
use std::sync::Arc;

use super::timeline::{RecordedEvent, Timeline};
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

impl Point {
    /// Whether the point is known to have passed, without asking the device.
    #[inline]
    pub(crate) fn has_passed(&self) -> bool {
        self.timeline.has_passed(self.count)
    }

    /// Asks the device, without waiting for it.
    pub(crate) fn is_done(&self) -> Result<bool> {
        self.reach(|mark| mark.event.is_done())
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.reach(|mark| mark.event.synchronize().map(|()| true)).map(drop)
    }

    /// Returns once the work before the point touches no memory any more, whatever it takes. On a lost
    /// device the point has not passed even then, as that work may have been cut short.
    pub(crate) fn drain(&self) {
        let wait = |mark: RecordedEvent| {
            mark.event.synchronize().map(|()| _ = self.timeline.advance(mark.count))
        };
        if let Err(error) =
            self.timeline.mark(self.count).and_then(|mark| mark.map_or(Ok(()), wait))
        {
            self.timeline.context.abandon("wait for work on memory that is being let go", &error);
        }
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.timeline.context.health.is_lost()
    }

    /// Records an event now, so that waiting for the point will not wait for later work.
    pub(crate) fn request_event(&self) -> Result<()> {
        self.timeline.mark(self.count).map(drop)
    }

    fn reach(&self, has_passed: impl FnOnce(&RecordedEvent) -> Result<bool>) -> Result<bool> {
        self.timeline.refuse_host_wait()?;
        if self.has_passed() {
            return Ok(true);
        }
        self.timeline.context.health.check_not_lost()?;
        let Some(mark) = self.timeline.mark(self.count)? else { return Ok(true) };
        let done = has_passed(&mark)?;
        if done {
            self.timeline.advance(mark.count)?;
        }
        Ok(done)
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
