//! The allocator's part in sleep: it gives all memory back, and later backs the same addresses again.

use std::ops::Range;

use super::Allocator;
use crate::backend::Address;
use crate::context::{Point, keep_latest};
use crate::error::Result;
use crate::order::Ranges;

impl Allocator {
    /// Runs `copy`, which queues another device's copy to or from this memory, and gives its end.
    pub(crate) fn visit(&self, copy: impl FnOnce() -> Result<Point>) -> Result<()> {
        let visits = self.visits.read();
        let end = self.context.check_awake().and_then(|()| copy())?;
        let mut ends = visits.lock();
        ends.push(end);
        ends.retain(|end| !end.has_passed());
        keep_latest(&mut ends);
        Ok(())
    }

    /// Waits for those copies. Call once the device is marked as asleep.
    pub(crate) fn wait_for_visits(&self) -> Result<()> {
        let ends = self.visits.write().get_mut().clone();
        let wait = |end: &Point| if end.drain_if_lost() { Ok(()) } else { end.wait() };
        ends.iter().try_for_each(wait)
    }

    /// The blocks whose contents only graphs can reach.
    pub(crate) fn orphans(&self) -> Vec<Range<Address>> {
        let state = self.state.lock();
        let orphans = state.blocks.iter().filter(|(_, entry)| entry.tag.is_orphan());
        orphans.map(|(&start, entry)| start..start + entry.tag.bytes()).collect()
    }

    /// The parts of `range` that have this allocator's memory.
    pub(crate) fn backed(&self, range: Range<Address>) -> Vec<Range<Address>> {
        let state = self.state.lock();
        let runs = state.backing.runs(0..range.end).rev().map(|(run, _)| run);
        let mut parts = Ranges::default();
        runs.take_while(|run| run.end > range.start).for_each(|run| parts.insert(run));
        parts.within(&range).collect()
    }

    /// Keeps the pages of blocks that are dropped, until the result is.
    pub(crate) fn pause_releases(&self) -> impl Drop {
        struct Pause<'a>(&'a Allocator);
        impl Drop for Pause<'_> {
            fn drop(&mut self) {
                self.0.state.lock().resume_releases();
            }
        }
        self.state.lock().paused = Some(Vec::new());
        Pause(self)
    }

    /// No work may be using the memory.
    pub(crate) fn release_all(&self) {
        self.state.lock().backing.release_all();
        self.trace();
    }

    pub(crate) fn restore_all(&self) -> Result<()> {
        let restored = self.state.lock().backing.restore_all();
        self.trace();
        restored.map_err(|error| self.explain(error, self.usage().in_use))
    }
}
