//! Memory on its way back to the driver.
//!
//! No stream is made to wait for another just to free, and a drop queues nothing on a stream that may
//! be stalled. A block waits here until its work is done, and is then freed on a stream that has no
//! other work. A stream that is about to allocate also frees, in its own order, what only it still uses.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytesize::ByteSize;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::backend::{Address, RawStream};
use crate::context::{Context, Pending, Point, Points, Timeline};
use crate::error::Result;
use crate::order::{Operation, Target};

pub(super) struct Frees {
    context: Arc<Context>,
    /// It never waits, and stays open after a release.
    stream: Arc<dyn RawStream>,
    /// Each address with its bytes. `None` stands for frees that a stream has queued.
    pending: Mutex<Pending<Option<(Address, usize)>>>,
    bytes: AtomicU64,
    /// By a stream's id, the last free that is queued on it.
    queued: Mutex<FxHashMap<u64, Point>>,
}

impl Frees {
    pub(super) fn new(context: Arc<Context>) -> Result<Self> {
        let stream = context.driver.create_stream(0)?;
        let (pending, bytes, queued) = Default::default();
        Ok(Self { context, stream, pending, bytes, queued })
    }

    /// The bytes that the driver has yet to be given.
    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Frees a block once `uses` have passed.
    pub(super) fn push(&self, uses: Points, address: Address, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Relaxed);
        let mut pending = self.pending.lock();
        match pending.push(uses, Some((address, bytes))) {
            Some(idle) => self.free(idle),
            // A failure leaves them for the next call, which reports it.
            None => _ = pending.take_some(|done| self.free(done)),
        }
    }

    fn free(&self, block: Option<(Address, usize)>) {
        let Some((address, bytes)) = block else { return };
        // SAFETY: the block has no owner left, and the work on it is done.
        let free = || unsafe { self.stream.free(address) };
        if let Err(error) = free().or_else(|_| free()) {
            self.context.give_up("free a buffer", &error);
            log::error!("a drop could not return {}: {error}", ByteSize(bytes as u64));
        }
        self.bytes.fetch_sub(bytes as u64, Relaxed);
    }

    /// Frees a block in `timeline`'s order. This blocks while that stream's queue is full.
    ///
    /// # Safety
    /// The block has no owner left, and no other stream has work on it.
    pub(super) unsafe fn free_on(&self, timeline: &Arc<Timeline>, address: Address) -> Result<()> {
        // SAFETY: as above.
        let free = |raw: &dyn RawStream| unsafe { raw.free(address) };
        let (count, ()) =
            Target::internal(timeline).submit(Operation::named(&"free"), &[], free)?;
        self.queued.lock().insert(timeline.id, timeline.point(count));
        Ok(())
    }

    /// From now on, the frees that are queued on `timeline` are waited for like the others.
    pub(super) fn watch_queued(&self, timeline: &Timeline) {
        let last = self.queued.lock().remove(&timeline.id);
        last.into_iter().for_each(|last| _ = self.pending.lock().push(smallvec![last], None));
    }

    /// Frees what is done.
    pub(super) fn collect(&self) -> Result<()> {
        self.pending.lock().take_done(|done| self.free(done))
    }

    /// Frees all that an allocation on `timeline` could reuse without a wait.
    pub(super) fn collect_for(&self, timeline: &Arc<Timeline>) -> Result<()> {
        if self.bytes() == 0 {
            return Ok(());
        }
        let next = || self.pending.lock().take_behind(timeline, Option::is_some);
        while let Some((uses, Some((address, bytes)))) = next() {
            self.bytes.fetch_sub(bytes as u64, Relaxed);
            // SAFETY: the block was dropped, and only this stream's work on it is pending.
            unsafe { self.free_on(timeline, address) }
                .inspect_err(|_| self.push(uses, address, bytes))?;
        }
        self.pending.lock().take_some(|done| self.free(done))
    }

    /// A number that stands for the frees so far.
    pub(super) fn horizon(&self) -> u64 {
        self.pending.lock().pushed()
    }

    /// Frees what is done, and counts the points that the frees before `horizon` still wait for.
    pub(super) fn left_before(&self, horizon: u64) -> Result<usize> {
        self.collect().map(|()| self.pending.lock().points_of_first(horizon).count())
    }

    /// Waits for the frees so far. This works on a lost device too, whose next opening needs the memory.
    pub(super) fn wait(&self) -> Result<()> {
        let points: Vec<Point> = self.pending.lock().points_of_first(u64::MAX).cloned().collect();
        let wait = |point: &Point| if point.is_lost() { Ok(()) } else { point.wait() };
        points.iter().map(wait).fold(Ok(()), Result::and).and(self.collect())
    }

    /// Returns the memory that has been freed to the system.
    pub(super) fn trim(&self) -> Result<()> {
        self.stream.synchronize().and(self.context.driver.trim())
    }
}

impl Drop for Frees {
    fn drop(&mut self) {
        self.pending.lock().drain().for_each(|block| self.free(block));
    }
}
