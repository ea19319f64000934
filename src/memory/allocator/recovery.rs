//! Giving idle memory back to the driver: when asked to, and when anything finds too little.

use std::sync::atomic::Ordering::Relaxed;

use log::Level;

use super::{Allocator, Tier};
use crate::context::{Point, Points, count_done, keep_latest};
use crate::error::{Error, Result};
use crate::process::{Backoff, deferred};

impl Allocator {
    /// Runs `attempt` again, with more memory, for as long as it finds none and more can be had. Hold
    /// no lock.
    #[inline]
    pub(crate) fn with_recovery<R>(&self, attempt: impl FnMut() -> Result<R>) -> Result<R> {
        self.with_retries(attempt, false)
    }

    /// The same, for a caller that `may_spill` if this fails.
    #[inline]
    pub(super) fn with_retries<R>(
        &self,
        mut attempt: impl FnMut() -> Result<R>,
        may_spill: bool,
    ) -> Result<R> {
        match attempt() {
            Err(error) if error.is_exhausted() => self.recover(error, attempt, may_spill),
            result => result,
        }
    }

    /// Like [`with_recovery`](Self::with_recovery), for an attempt to get `bytes` for a buffer.
    #[cold]
    pub(in crate::memory) fn or_out_of_memory<R>(
        &self,
        bytes: usize,
        attempt: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        if bytes as u64 > self.sizes.limit {
            return Err(self.out_of_memory(bytes as u64));
        }
        self.with_recovery(attempt).map_err(|error| self.explain(error, bytes as u64))
    }

    /// Turns a lack of resources into the out-of-memory error for `requested` bytes.
    pub(super) fn explain(&self, error: Error, requested: u64) -> Error {
        if error.is_exhausted() { self.out_of_memory(requested).caused_by(error) } else { error }
    }

    /// A loop at the limit retries in every round, so only the first retry is a warning, and then each that
    /// doubles their number. Spills have a warning of their own.
    fn log_retry(&self, shortage: &Error, may_spill: bool) {
        let is_news = !may_spill && (self.retries.fetch_add(1, Relaxed) + 1).is_power_of_two();
        let level = if is_news { Level::Warn } else { Level::Debug };
        let device = self.context.id();
        log::log!(level, "device {device}: {shortage}; emptied the caches, and will retry");
    }

    #[cold]
    fn recover<R>(
        &self,
        mut shortage: Error,
        mut attempt: impl FnMut() -> Result<R>,
        may_spill: bool,
    ) -> Result<R> {
        // Other threads may take and drop memory between a round and its retry.
        let mut earlier = None;
        for _ in 0..4 {
            deferred::run();
            self.empty_caches();
            let frees = self.state.lock().frees;
            if earlier.replace(frees) == Some(frees) {
                break;
            }
            self.log_retry(&shortage, may_spill);
            // It retries as work ends, since the last of it may be behind a stalled stream.
            let mut points = self.points();
            let mut backoff = Backoff::default();
            let mut last = usize::MAX;
            while last > 0 {
                let mut left = Vec::new();
                for stream in points.chunk_by(|a, b| a.is_on(&b.timeline)) {
                    left.extend_from_slice(&stream[count_done(stream, Point::is_over)?..]);
                }
                points = left;
                if points.len() == std::mem::replace(&mut last, points.len()) {
                    backoff.pause();
                    continue;
                }
                self.release_idle()?;
                match attempt() {
                    Err(error) if error.is_exhausted() => shortage = error,
                    result => return result,
                }
            }
        }
        Err(shortage)
    }

    /// What free memory waits for, in each stream's order.
    fn points(&self) -> Vec<Point> {
        let mut points: Vec<Point> = self.state.lock().points().cloned().collect();
        points.sort_unstable_by_key(|point| (point.timeline.id, point.count));
        points
    }

    /// Gives back the pages and segments of the device that are free, and whose work is over.
    pub(super) fn release_idle(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.spare.release();
        state.sweep_all()?;
        let idle = state
            .take_idle(Tier::Device, u64::MAX, |heap, run| self.backing.note_released(heap, run))?;
        self.backing.release(idle, state);
        Ok(())
    }

    /// Likewise, and the pages that allocations have spilled to.
    pub(super) fn release_all_idle(&self) -> Result<()> {
        self.release_idle()?;
        self.state.lock().release_pages(Tier::Host, u64::MAX).map(drop)
    }

    /// Like [`trim`](Self::trim), without the memory that work is still pending on.
    pub(crate) fn release_cached(&self) -> Result<()> {
        self.empty_caches();
        self.release_idle()
    }

    /// Gives back all memory that nothing uses, once the work on it is done. This works on a lost device
    /// too, whose next opening needs the memory.
    pub(crate) fn trim(&self) -> Result<()> {
        self.empty_caches();
        let mut points: Points = self.points().into();
        keep_latest(&mut points);
        let wait = |point: &Point| if point.is_lost() { Ok(()) } else { point.wait() };
        let result = points.iter().map(wait).fold(Ok(()), Result::and).and(self.release_all_idle());
        self.state.lock().note_trim();
        self.trace();
        result
    }
}
