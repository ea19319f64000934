//! The streams of one device, from their creation until their last work is done.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::copied::CopiedBytes;
use super::point::Point;
use super::timeline::{Commons, Role, Timeline};
use crate::backend::RawStream;
use crate::context::Context;
use crate::error::Result;

pub(crate) struct Registry {
    context: Arc<Context>,
    commons: Arc<Commons>,
    /// Frees memory that several streams have used. It stays open after a release.
    pub(crate) free_stream: Arc<Timeline>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: BTreeMap<u64, Arc<Timeline>>,
    /// The final points of closed streams that may not have passed.
    closing: VecDeque<Point>,
    /// Private streams that no blocking copy is using.
    idle: Vec<Arc<Timeline>>,
}

impl Registry {
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        let commons = Arc::<Commons>::default();
        let raw = context.driver.create_stream(0)?;
        let free_stream = Timeline::new(context.clone(), commons.clone(), raw, Role::Private);
        Ok(Self { context, commons, free_stream, state: Mutex::default() })
    }

    pub(crate) fn create(&self, priority: u32, role: Role) -> Result<Arc<Timeline>> {
        self.context.health.check()?;
        self.adopt(self.context.driver.create_stream(priority)?, role)
    }

    pub(crate) fn adopt(&self, raw: Arc<dyn RawStream>, role: Role) -> Result<Arc<Timeline>> {
        let handle = raw.raw();
        let timeline = Timeline::new(self.context.clone(), self.commons.clone(), raw, role);
        let mut state = self.state.lock();
        // Checked under the lock, so that a release either sees this stream or is seen here.
        self.context.health.check()?;
        state.open.insert(timeline.id, timeline.clone());
        drop(state);
        log::debug!("device {}: opened {timeline} ({handle:p})", self.context.id());
        Ok(timeline)
    }

    pub(crate) fn close(&self, timeline: &Arc<Timeline>) {
        timeline.close();
        let end = timeline.end();
        let mut state = self.state.lock();
        if state.open.remove(&timeline.id).is_none() {
            return;
        }
        state.closing.push_back(end);
        // Looks at two for each one added, so the list stays as short as the work allows.
        let oldest: Vec<Point> = state.closing.iter().take(2).cloned().collect();
        drop(state);
        log::debug!("device {}: closed {timeline}", self.context.id());
        oldest.iter().for_each(|point| _ = point.is_done());
        let mut state = self.state.lock();
        for _ in 0..oldest.len() {
            let point = state.closing.pop_front().filter(|point| !point.has_passed());
            state.closing.extend(point);
        }
    }

    /// Runs a blocking copy on a private stream, so that it waits for no unrelated work.
    pub(crate) fn with_private<R>(
        &self,
        copy: impl FnOnce(&Arc<Timeline>) -> Result<R>,
    ) -> Result<R> {
        let idle = self.state.lock().idle.pop();
        let timeline = idle.map_or_else(|| self.create(0, Role::Private), Ok)?;
        let result = copy(&timeline);
        match result {
            Ok(_) => self.state.lock().idle.push(timeline),
            Err(_) => self.close(&timeline),
        }
        result
    }

    fn snapshot(&self) -> (Vec<Arc<Timeline>>, Vec<Point>) {
        let mut state = self.state.lock();
        state.closing.retain(|point| !point.has_passed());
        (state.open.values().cloned().collect(), state.closing.iter().cloned().collect())
    }

    /// Waits for every stream in turn. The driver's wait for a whole device would break captures.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let (open, closing) = self.snapshot();
        for timeline in open.iter().chain([&self.free_stream]) {
            // A stream that was closed in the meantime has its final event.
            timeline.synchronize().or_else(|error| match timeline.raw() {
                Ok(_) => Err(error),
                Err(_) => timeline.end().wait(),
            })?;
        }
        closing.iter().try_for_each(Point::wait)
    }

    /// Like [`synchronize`](Self::synchronize), but after a failure too no work runs any more.
    pub(crate) fn drain(&self) -> Result<()> {
        self.synchronize().inspect_err(|_| self.all().for_each(|timeline| timeline.end().drain()))
    }

    /// This works on a lost device too, whose next opening needs the memory.
    pub(crate) fn wait_for_frees(&self) -> Result<()> {
        let wait = |timeline: Arc<Timeline>| {
            let point = timeline.point(timeline.last_free.load(Relaxed));
            point.wait().inspect_err(|_| point.drain())
        };
        self.all().map(wait).fold(Ok(()), Result::and)
    }

    fn all(&self) -> impl Iterator<Item = Arc<Timeline>> {
        let (open, closing) = self.snapshot();
        open.into_iter()
            .chain(closing.into_iter().map(|end| end.timeline))
            .chain([self.free_stream.clone()])
    }

    /// Call once the device is marked as released.
    pub(crate) fn close_all(&self) {
        self.snapshot().0.iter().for_each(|timeline| self.close(timeline));
        self.state.lock().idle.clear();
    }

    /// The open streams that users hold.
    pub(crate) fn stream_count(&self) -> usize {
        self.state.lock().open.values().filter(|open| matches!(open.role, Role::User)).count()
    }

    pub(crate) fn event_count(&self) -> usize {
        self.commons.events.count()
    }

    pub(crate) fn copied(&self) -> &CopiedBytes {
        &self.commons.copied
    }

    pub(crate) fn wait_count(&self) -> u64 {
        self.commons.waits.load(Relaxed)
    }
}
