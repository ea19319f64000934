//! Who has used a piece of memory, and whom the next user must wait for.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::context::Context;
use crate::context::point::Point;
use crate::context::timeline::{Role, Timeline};
use crate::error::Result;
use crate::trace::Tag;

/// For this many operations after a block has crossed streams, each is followed by an event. A
/// pipeline's buffers keep renewing that; weights that crossed once stop paying for it.
const EAGER_OPERATIONS: u8 = 32;

/// Something with a history that a graph can own.
pub(crate) trait Resource: Send + Sync {
    fn history(&self) -> &History;
}

pub(crate) trait Shared: Sync {
    fn share(&self) -> Arc<dyn Resource>;
}

impl<R: Resource + 'static> Shared for Arc<R> {
    fn share(&self) -> Arc<dyn Resource> {
        self.clone()
    }
}

impl Shared for Arc<dyn Resource> {
    fn share(&self) -> Arc<dyn Resource> {
        self.clone()
    }
}

/// One operand of an operation.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub(crate) history: &'a History,
    pub(crate) owner: &'a dyn Shared,
    pub(crate) write: bool,
    /// Whether it may belong to another device of the manager.
    pub(crate) shared: bool,
}

impl<'a> Access<'a> {
    #[inline]
    pub(crate) fn new<R: Resource + 'static>(resource: &'a Arc<R>, write: bool) -> Self {
        Self { history: resource.history(), owner: resource, write, shared: false }
    }

    pub(crate) fn erased(resource: &'a Arc<dyn Resource>, write: bool) -> Self {
        Self { history: resource.history(), owner: resource, write, shared: true }
    }

    #[inline]
    pub(crate) fn shared(self, shared: bool) -> Self {
        Self { shared, ..self }
    }
}

pub(crate) struct History {
    pub(crate) context: Arc<Context>,
    pub(crate) tag: Option<Arc<Tag>>,
    /// The stream whose cache the memory goes back to, and whether another one has used it.
    home: u64,
    has_left_home: AtomicBool,
    /// Held for the length of a copy that takes several operations, to keep replays out of it.
    pub(crate) turn: Mutex<()>,
    /// How many guards give the host access. Raised under the lock, and lowered without it, as a
    /// guard may be dropped inside `run`.
    guards: AtomicUsize,
    uses: Mutex<Uses>,
}

#[derive(Clone, Default)]
pub(crate) struct Uses {
    write: Option<Point>,
    /// Sorted by stream. A stream that is listed here is ordered after `write`.
    reads: SmallVec<[Point; 1]>,
    eager: u8,
}

impl History {
    pub(crate) fn new(context: Arc<Context>, tag: Option<Arc<Tag>>) -> Self {
        Self {
            context,
            tag,
            home: 0,
            has_left_home: AtomicBool::new(false),
            turn: Mutex::new(()),
            guards: AtomicUsize::new(0),
            uses: Mutex::default(),
        }
    }

    /// The history of memory that was allocated at `point`. That counts as a write.
    pub(crate) fn allocated(point: Point, tag: Arc<Tag>) -> Self {
        let (context, home) = (point.timeline.context.clone(), point.timeline.id);
        let uses = Mutex::new(Uses { write: Some(point), ..Uses::default() });
        Self { home, uses, ..Self::new(context, Some(tag)) }
    }

    /// The history of a part that is ordered independently from here on.
    pub(crate) fn fork(&self, tag: Arc<Tag>) -> Self {
        let uses = Mutex::new(self.uses.lock().clone());
        Self { uses, ..Self::new(self.context.clone(), Some(tag)) }
    }

    /// Takes a part's history back. Only a write may follow, as the part's write is kept as a read.
    pub(crate) fn merge(&self, part: &History) {
        let pending = part.pending(true);
        let mut uses = self.uses.lock();
        pending.iter().for_each(|point| uses.add_read(&point.timeline, point.count));
        self.has_left_home.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Uses> {
        self.uses.lock()
    }

    /// The count of this stream's last such access, if another one would change nothing but that.
    #[inline(always)]
    pub(crate) fn try_repeat(
        &self,
        timeline: &Timeline,
        write: bool,
    ) -> Option<MappedMutexGuard<'_, u64>> {
        let is_own = |point: &Point| std::ptr::eq(&*point.timeline, timeline);
        let found = MutexGuard::try_map(self.uses.try_lock()?, |uses| {
            let last = match (write, &mut uses.reads[..]) {
                _ if uses.eager > 0 => None,
                (true, []) => uses.write.as_mut(),
                (true, [read]) if is_own(read) => uses.write.as_mut(),
                (false, [read]) => Some(read),
                _ => None,
            };
            last.filter(|point| is_own(point)).map(|point| &mut point.count)
        });
        found.ok()
    }

    #[inline]
    pub(crate) fn note_stream(&self, timeline: &Timeline) {
        if timeline.id != self.home {
            self.has_left_home.store(true, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn has_left_home(&self) -> bool {
        self.has_left_home.load(Relaxed)
    }

    /// What a reader, or a writer, has to wait for and is not known to have passed.
    pub(crate) fn pending(&self, write: bool) -> SmallVec<[Point; 2]> {
        let uses = self.uses.lock();
        let reads = if write { &uses.reads[..] } else { &[] };
        uses.write.iter().chain(reads).filter(|point| !point.has_passed()).cloned().collect()
    }

    /// Waits on the host until a reader, or a writer, would have nothing to wait for.
    pub(crate) fn wait(&self, write: bool) -> Result<()> {
        self.pending(write).iter().try_for_each(Point::wait)
    }

    /// Returns once no work touches the memory any more, and forgets that work. Call only as its sole
    /// owner. See [`Point::drain`].
    pub(crate) fn drain(&self) {
        self.pending(true).iter().for_each(Point::drain);
        *self.uses.lock() = Uses::default();
    }

    /// The pending uses on streams other than the home one. If there is none, the memory counts as
    /// never having crossed streams. Call only as its sole owner.
    pub(crate) fn pending_elsewhere(&self) -> SmallVec<[Point; 2]> {
        let mut away = self.pending(true);
        // A lost device's uses never pass, and waiting for them would pass its loss on.
        if away.iter().any(Point::is_lost) {
            self.drain();
            away.clear();
        }
        away.retain(|point| point.timeline.id != self.home);
        if away.is_empty() {
            let mut uses = self.uses.lock();
            uses.write.take_if(|point| point.timeline.id != self.home);
            uses.reads.retain(|point| point.timeline.id == self.home);
            uses.eager = 0;
            self.has_left_home.store(false, Relaxed);
        }
        away
    }

    /// Refuses replays until [`end_host_access`](Self::end_host_access).
    pub(crate) fn begin_host_access(&self) {
        let _uses = self.uses.lock();
        self.guards.fetch_add(1, Relaxed);
    }

    pub(crate) fn end_host_access(&self) {
        self.guards.fetch_sub(1, Release);
    }

    pub(crate) fn has_host_access(&self) -> bool {
        self.guards.load(Acquire) > 0
    }
}

impl Uses {
    /// Calls `wait` for each use on another stream that this access conflicts with, with the reason.
    #[inline]
    pub(crate) fn conflicts(
        &mut self,
        timeline: &Timeline,
        write: bool,
        mut wait: impl FnMut(&Point, &'static str),
    ) {
        let mut has_crossed = false;
        let mut conflict = |point: &Point, reason| {
            if point.timeline.id != timeline.id {
                let is_private = |timeline: &Timeline| matches!(timeline.role, Role::Private);
                has_crossed |= !is_private(timeline) && !is_private(&point.timeline);
                wait(point, reason);
            }
        };
        if let Some(point) = self.write.as_ref().filter(|_| self.find(timeline).is_err()) {
            conflict(point, if write { "write after write" } else { "read after write" });
        }
        if write {
            self.reads.iter().for_each(|point| conflict(point, "write after read"));
        }
        if has_crossed {
            self.eager = EAGER_OPERATIONS;
        }
    }

    /// Enters an access that has waited for its conflicts. Tells whether an event should follow it.
    #[inline]
    pub(crate) fn enter(&mut self, timeline: &Arc<Timeline>, count: u64, write: bool) -> bool {
        if write {
            // The own stream's entry stays, to spare its reference count.
            self.reads.retain(|point| point.timeline.id == timeline.id);
            match &mut self.write {
                Some(point) if point.timeline.id == timeline.id => point.count = count,
                other => *other = Some(timeline.point(count)),
            }
        } else {
            self.add_read(timeline, count);
        }
        let is_eager = self.eager > 0;
        self.eager -= u8::from(is_eager);
        is_eager
    }

    #[inline]
    fn find(&self, timeline: &Timeline) -> Result<usize, usize> {
        self.reads.binary_search_by_key(&timeline.id, |point| point.timeline.id)
    }

    #[inline]
    fn add_read(&mut self, timeline: &Arc<Timeline>, count: u64) {
        match self.find(timeline) {
            Ok(index) => self.reads[index].count = self.reads[index].count.max(count),
            Err(index) => {
                self.reads.insert(index, timeline.point(count));
                // Forgets the streams that are done, at a cost that is constant on average.
                if self.reads.len() >= 8 && self.reads.len() == self.reads.capacity() {
                    self.reads.retain(|point| !point.has_passed());
                    self.reads.reserve(self.reads.len());
                }
            }
        }
    }
}
