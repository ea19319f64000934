//! Who has used a resource, and so whom the next user must wait for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrayvec::ArrayVec;
use smallvec::SmallVec;

use super::mode::Mode;
use crate::context::{Point, Points, Role, Timeline};
use crate::error::{Error, Result};
use crate::process::{SpinGuard, SpinLock};

/// For this many operations after a resource has crossed streams, each is followed by an event. A
/// pipeline's buffers keep renewing that; weights that crossed once stop paying for it.
const EAGER_OPERATIONS: u8 = 32;

/// An operation with more operands takes the general way.
const MOST_REPEATED: usize = 16;

/// The count of a write that never ends, and so makes every other use take the path of a conflict.
const WITHHELD: u64 = u64::MAX;

pub(super) fn check_not_withheld(point: &Point) -> Result<()> {
    match point.count {
        WITHHELD => Err(Error::capture(
            "a buffer that is allocated in a pool has memory of its own only once its capture has ended well: use it through that capture's stream, or afterwards",
        )),
        _ => Ok(()),
    }
}

#[derive(Default)]
pub(crate) struct History {
    uses: SpinLock<Uses>,
    /// Whether a stream has been added since [`pending_elsewhere`](Self::pending_elsewhere) last found
    /// nothing. It spares most frees the lock.
    has_new_stream: AtomicBool,
}

/// Each stream's last use of one kind.
type Latest = SmallVec<[Point; 1]>;

#[derive(Clone, Default)]
struct Uses {
    write: Option<Point>,
    /// Sorted by stream. A stream that is listed here is ordered after `write`.
    reads: Latest,
    /// The [`Mode::Disjoint`] accesses, likewise.
    disjoint: Latest,
    eager: u8,
}

impl Uses {
    /// The stream's last use of this kind, if an access has no conflict and only takes the place of that.
    #[inline(always)]
    fn own(&mut self, timeline: &Timeline, mode: Mode) -> Option<&mut Point> {
        let last = match (mode, &mut self.reads[..]) {
            (Mode::Disjoint, _) => return None,
            (Mode::Read, [read]) => read,
            (Mode::Read, _) => return None,
            (_, []) => self.write.as_mut()?,
            (_, [read]) if read.is_on(timeline) => self.write.as_mut()?,
            _ => return None,
        };
        (last.is_on(timeline) && self.disjoint.is_empty()).then_some(last)
    }
}

impl History {
    fn of(uses: Uses) -> Self {
        Self { uses: SpinLock::new(uses), has_new_stream: AtomicBool::new(false) }
    }

    /// The history of memory whose earlier owners may use it until `point`. That counts as a write.
    pub(crate) fn after(point: Option<Point>) -> Self {
        Self::of(Uses { write: point, ..Uses::default() })
    }

    /// Refuses every use outside the capture that `branch` belongs to, until [`admit`](Self::admit).
    pub(crate) fn withhold(&self, branch: &Arc<Timeline>) {
        self.lock().set_write(branch, WITHHELD);
    }

    /// Likewise, unless the resource has been used. Tells whether it is withheld.
    pub(crate) fn withhold_if_unused(&self, branch: &Arc<Timeline>) -> bool {
        let mut locked = self.lock();
        let Uses { write, reads, disjoint, .. } = &*locked.uses;
        let is_unused = write.is_none() && reads.is_empty() && disjoint.is_empty();
        if is_unused {
            locked.set_write(branch, WITHHELD);
        }
        is_unused
    }

    pub(crate) fn admit(&self) {
        self.uses.lock().write = None;
    }

    /// Fails if the resource is withheld from a stream of this `role`.
    pub(super) fn check_admitted(&self, role: Role) -> Result<()> {
        let uses = self.uses.lock();
        uses.write
            .iter()
            .filter(|point| point.timeline.role != role)
            .try_for_each(check_not_withheld)
    }

    /// The history of a part that is ordered independently from here on.
    pub(crate) fn fork(&self) -> Self {
        Self::of(self.uses.lock().clone())
    }

    /// Takes a part's history back. Only a write may follow, as the part's write is kept as a read.
    pub(crate) fn merge(&self, part: &History) {
        self.add_reads(&part.pending(true));
    }

    /// Makes every later use wait for all that `member` has pending.
    pub(crate) fn absorb(&self, member: &History) -> Result<()> {
        let (writes, all) = (member.pending(false), member.pending(true));
        writes.iter().try_for_each(check_not_withheld)?;
        self.add_reads(&all);
        let mut locked = self.lock();
        writes.iter().for_each(|point| locked.add(Mode::Disjoint, &point.timeline, point.count));
        Ok(())
    }

    /// Makes the next write wait for `points`.
    pub(crate) fn add_reads(&self, points: &[Point]) {
        let mut locked = self.lock();
        points.iter().for_each(|point| locked.add(Mode::Read, &point.timeline, point.count));
    }

    /// Enters an operation that repeats the stream's last use of each history, and so needs neither a wait
    /// nor an event. Most do. If it is any other, this enters nothing and gives false.
    #[inline(always)]
    pub(super) fn enter_repeated<'a>(
        accesses: impl Iterator<Item = (&'a Self, Mode)>,
        timeline: &Timeline,
        count: u64,
    ) -> bool {
        let mut locked = ArrayVec::<_, MOST_REPEATED>::new();
        for (history, mode) in accesses {
            let Some(uses) = history.uses.try_lock().filter(|uses| uses.eager == 0) else {
                return false;
            };
            let last = SpinGuard::try_map(uses, |uses| uses.own(timeline, mode));
            if !last.is_ok_and(|last| locked.try_push(last).is_ok()) {
                return false;
            }
        }
        locked.iter_mut().for_each(|last| last.count = count);
        true
    }

    #[inline(always)]
    pub(super) fn try_lock(&self) -> Option<Locked<'_>> {
        Some(Locked { uses: self.uses.try_lock()?, has_new_stream: &self.has_new_stream })
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        Locked { uses: self.uses.lock(), has_new_stream: &self.has_new_stream }
    }

    /// The stream's id and the count of each use.
    pub(crate) fn last_uses(&self) -> Vec<(u64, u64)> {
        let uses = self.uses.lock();
        let all = uses.write.iter().chain(&uses.disjoint).chain(&uses.reads);
        all.map(|point| (point.timeline.id, point.count)).collect()
    }

    /// Whether nothing has written the resource since the write that ends at `point`.
    pub(crate) fn is_last_write(&self, point: &Point) -> bool {
        let uses = self.uses.lock();
        let is_same = |write: &Point| write.is_on(&point.timeline) && write.count == point.count;
        uses.disjoint.is_empty() && uses.write.as_ref().is_some_and(is_same)
    }

    /// What a reader, or a writer, has to wait for and is not known to have passed.
    pub(crate) fn pending(&self, write: bool) -> Points {
        let uses = self.uses.lock();
        let reads = if write { &uses.reads[..] } else { &[] };
        let all = uses.write.iter().chain(&uses.disjoint).chain(reads);
        all.filter(|point| !point.has_passed()).cloned().collect()
    }

    /// What a writer would have to wait for, as in [`pending`](Self::pending).
    #[inline]
    pub(crate) fn into_pending(self) -> Points {
        let Uses { write, reads, disjoint, .. } = self.uses.into_inner();
        let mut pending = Points::new();
        let mut add = |point: Point| {
            if !point.has_passed() {
                pending.push(point);
            }
        };
        write.into_iter().for_each(&mut add);
        disjoint.into_iter().for_each(&mut add);
        reads.into_iter().for_each(add);
        pending
    }

    /// Waits on the host until a reader, or a writer, would have nothing to wait for.
    pub(crate) fn wait(&self, write: bool) -> Result<()> {
        self.pending(write)
            .iter()
            .try_for_each(|point| check_not_withheld(point).and_then(|()| point.wait()))
    }

    /// Whether [`pending_elsewhere`](Self::pending_elsewhere) could find anything.
    #[inline]
    pub(crate) fn has_new_stream(&self) -> bool {
        self.has_new_stream.load(Relaxed)
    }

    /// The pending uses on streams other than `timeline`. The uses that are over are forgotten, so
    /// call this only for a resource that has no user.
    pub(crate) fn pending_elsewhere(&self, timeline: &Timeline) -> Points {
        let mut elsewhere = self.pending(true);
        elsewhere.retain(|point| !point.is_on(timeline));
        elsewhere.retain(|point| !point.drain_if_lost());
        let is_kept = |point: &Point| {
            point.is_on(timeline) || elsewhere.iter().any(|other| other.is_on(&point.timeline))
        };
        let mut uses = self.uses.lock();
        uses.write.take_if(|point| !is_kept(point));
        uses.reads.retain(|point| is_kept(point));
        uses.disjoint.retain(|point| is_kept(point));
        if elsewhere.is_empty() {
            // The next owner's disjoint accesses must wait for this one's.
            uses.write = uses.disjoint.pop().or(uses.write.take());
            uses.eager = 0;
            self.has_new_stream.store(false, Relaxed);
        }
        elsewhere
    }
}

/// A history while an operation is entered in it.
pub(super) struct Locked<'a> {
    uses: SpinGuard<'a, Uses>,
    has_new_stream: &'a AtomicBool,
}

impl Locked<'_> {
    /// Calls `wait` for each use on another stream that this access conflicts with, with the reason.
    #[inline(always)]
    pub(super) fn conflicts(
        &mut self,
        timeline: &Timeline,
        mode: Mode,
        mut wait: impl FnMut(&Point, &'static str),
    ) {
        let Uses { write: last_write, reads, disjoint, eager } = &mut *self.uses;
        let write = mode.writes();
        let after_write = if write { "write after write" } else { "read after write" };
        let mut conflict = |point: &Point, reason| {
            if timeline.role != Role::Private && point.timeline.role != Role::Private {
                *eager = EAGER_OPERATIONS;
            }
            wait(point, reason);
        };
        if let Some(point) = last_write.as_ref().filter(|point| !point.is_on(timeline))
            && find(reads, timeline).is_err()
        {
            conflict(point, after_write);
        }
        if !disjoint.is_empty() && mode != Mode::Disjoint {
            let others = disjoint.iter().filter(|point| !point.is_on(timeline));
            others.for_each(|point| conflict(point, after_write));
        }
        if write {
            let others = reads.iter().filter(|point| !point.is_on(timeline));
            others.for_each(|point| conflict(point, "write after read"));
        }
    }

    /// Enters an access that will wait for its conflicts. Tells whether an event should follow it.
    #[inline(always)]
    pub(super) fn enter(&mut self, timeline: &Arc<Timeline>, count: u64, mode: Mode) -> bool {
        match self.uses.own(timeline, mode) {
            Some(last) => last.count = count,
            None if matches!(mode, Mode::Read | Mode::Disjoint) => self.add(mode, timeline, count),
            None => self.set_write(timeline, count),
        }
        let is_eager = self.uses.eager > 0;
        self.uses.eager -= u8::from(is_eager);
        is_eager
    }

    #[inline(never)]
    fn set_write(&mut self, timeline: &Arc<Timeline>, count: u64) {
        // The stream's own read stays, as it will likely read again.
        self.uses.reads.retain(|point| point.is_on(timeline));
        self.uses.disjoint.clear();
        self.uses.write = Some(timeline.point(count));
        self.has_new_stream.store(true, Relaxed);
    }

    /// Enters a read or a disjoint access.
    #[inline(never)]
    fn add(&mut self, mode: Mode, timeline: &Arc<Timeline>, count: u64) {
        let latest = if mode.writes() { &mut self.uses.disjoint } else { &mut self.uses.reads };
        match find(latest, timeline) {
            Ok(index) => latest[index].count = latest[index].count.max(count),
            Err(index) => {
                latest.insert(index, timeline.point(count));
                self.has_new_stream.store(true, Relaxed);
                // Forgets the streams that are done, at a cost that is constant on average.
                if latest.len() >= 8 && latest.len() == latest.capacity() {
                    latest.retain(|point| !point.has_passed());
                    latest.reserve(latest.len());
                }
            }
        }
    }
}

#[inline(always)]
fn find(reads: &[Point], timeline: &Timeline) -> Result<usize, usize> {
    reads.binary_search_by_key(&timeline.id, |point| point.timeline.id)
}
