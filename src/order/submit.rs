//! The protocol that orders one operation on one stream. See Notes [Stream ordering] and [Lock order].
//!
//! The driver's own code fills the instruction cache, which makes every instruction count on the way
//! of an operation that needs no wait. All else is kept out of line.

use std::sync::Arc;

use smallvec::SmallVec;

use super::foreign;
use super::history::{History, Locked};
use super::mode::Mode;
use super::operation::{EventTiming, Operation};
use super::resource::{Access, Resource};
use super::wait::Waits;
use crate::backend::RawStream;
use crate::context::{Role, StreamLock, Timeline};
use crate::error::{Error, Result};
use crate::process::entry::Inside;
use crate::trace::{Scope, TracedOperation};

/// A traced stream gets an event this often, so that it is seen to advance if nothing waits for it.
const TRACED_OPERATIONS_AN_EVENT: u64 = 16;

/// Each resource once, how it is used, and its locked history.
type Operands<'a> = SmallVec<[(&'a Resource, Mode, Locked<'a>); 8]>;

/// Queues `work` behind everything that conflicts with `accesses`, and gives the operation's count.
/// Work that fails or panics still counts, as it may have queued something.
#[inline(always)]
pub(super) fn order<R>(
    timeline: &Arc<Timeline>,
    operation: &Operation<'_>,
    accesses: &[Access<'_>],
    work: impl FnOnce(&dyn RawStream) -> Result<R>,
) -> Result<(u64, R)> {
    let _inside = Inside::begin();
    let mut stream = timeline.lock()?;
    let scope = if enter_repeated(timeline, &mut stream, operation, accesses) {
        None
    } else {
        prepare(timeline, &mut stream, operation, accesses)?
    };
    let result = work(&**stream.raw())?;
    drop(scope);
    // The work is queued either way. Without this event, one is recorded when it is needed.
    if (operation.timing == EventTiming::Now || timeline.is_foreign())
        && let Err(error) = stream.record_behind()
    {
        log::warn!("{timeline}: no event after {}: {error}", operation.name);
    }
    Ok((stream.count, result))
}

/// Does what [`prepare`] would and gives true, if that is only to count the operation and to enter it.
#[inline(always)]
fn enter_repeated(
    timeline: &Timeline,
    stream: &mut StreamLock<'_>,
    operation: &Operation<'_>,
    accesses: &[Access<'_>],
) -> bool {
    let histories = accesses.iter().map(|access| (&access.resource.history, access.mode));
    let is_repeated = operation.is_plain()
        && !(timeline.is_foreign() || timeline.context.is_asleep())
        && !(stream.is_event_wanted() || is_shown(timeline))
        && History::enter_repeated(histories, timeline, stream.count + 1);
    stream.count += u64::from(is_repeated);
    is_repeated
}

#[inline(always)]
fn is_shown(timeline: &Timeline) -> bool {
    timeline.context.tracer.is_on() || log::max_level() == log::LevelFilter::Trace
}

/// Counts the operation, enters it in the histories, and queues all that goes before its work.
#[inline(never)]
fn prepare<'a>(
    timeline: &'a Arc<Timeline>,
    stream: &mut StreamLock<'_>,
    operation: &Operation<'_>,
    mut accesses: &[Access<'_>],
) -> Result<Option<Box<Scope<'a>>>> {
    if timeline.is_foreign() {
        accesses = foreign::admit(timeline, &**stream.raw(), accesses)?;
    }
    begin(timeline, stream, operation)?;
    let (mut operands, mut waits) = (Operands::new(), Waits::default());
    if !try_lock(accesses, &mut operands) {
        lock(accesses, &mut operands);
    }
    if operation.is_unborrowed {
        wait_for_copies(timeline, stream, operation, accesses, &mut operands)?;
    }
    if let Some(point) = operation.after.filter(|point| !point.is_on(timeline)) {
        waits.add(point, "an explicit wait", None);
    }
    for (resource, mode, history) in &mut operands {
        history
            .conflicts(timeline, *mode, |point, reason| waits.add(point, reason, Some(resource)));
    }
    if !waits.is_empty() {
        waits.check()?;
    }
    stream.count += 1 + u64::from(operation.may_block);
    let mut wants_event = operation.timing != EventTiming::Late;
    let mut is_disjoint = false;
    for (_, mode, history) in &mut operands {
        is_disjoint |= *mode == Mode::Disjoint;
        wants_event |= history.enter(timeline, stream.count, *mode);
    }
    // This unlocks them. `drop` would first copy the whole list.
    operands.clear();

    if !waits.is_empty() {
        waits.insert(timeline, stream)?;
    }
    if operation.may_block {
        stream.record_start()?;
    } else if is_disjoint {
        stream.record_earlier()?;
    }
    if wants_event {
        stream.want_event();
    }
    Ok(if is_shown(timeline) { show(timeline, stream, operation, accesses, &waits) } else { None })
}

/// What is due once the stream is locked.
#[inline(always)]
fn begin(timeline: &Timeline, stream: &StreamLock<'_>, operation: &Operation<'_>) -> Result<()> {
    if timeline.context.is_asleep() && timeline.role != Role::Sleep {
        timeline.context.check_awake()?;
    }
    if stream.is_event_wanted() && !operation.may_block {
        stream.record_earlier()?;
    }
    Ok(())
}

/// Locks the histories in any order, unless one is taken or named twice.
#[inline(always)]
fn try_lock<'a>(accesses: &[Access<'a>], operands: &mut Operands<'a>) -> bool {
    for &Access { resource, mode, .. } in accesses {
        let Some(history) = resource.history.try_lock() else { return false };
        operands.push((resource, mode, history));
    }
    true
}

/// Waits for the histories' locks, in the order of their addresses.
#[cold]
fn lock<'a>(accesses: &[Access<'a>], operands: &mut Operands<'a>) {
    operands.clear();
    let locked =
        distinct(accesses).map(|(resource, mode)| (resource, mode, resource.history.lock()));
    operands.extend(locked);
}

/// Each resource once, by address, and how it is used.
fn distinct<'a>(accesses: &[Access<'a>]) -> impl Iterator<Item = (&'a Resource, Mode)> + use<'a> {
    let mut resources: SmallVec<[_; 8]> =
        accesses.iter().map(|access| (access.resource, access.mode)).collect();
    resources.sort_unstable_by_key(|&(resource, _)| std::ptr::from_ref(resource));
    resources.dedup_by(|again, first| {
        let is_same = std::ptr::eq(again.0, first.0);
        first.1 = if is_same { first.1.and(again.1) } else { first.1 };
        is_same
    });
    resources.into_iter()
}

/// Keeps an operation out of the middle of a copy, and away from memory that the host is using.
#[cold]
fn wait_for_copies<'a>(
    timeline: &Timeline,
    stream: &mut StreamLock<'_>,
    operation: &Operation<'_>,
    accesses: &[Access<'a>],
    operands: &mut Operands<'a>,
) -> Result<()> {
    let mut held = None;
    while let Some(&(busy, mode, _)) = operands.iter().find(|&&(resource, mode, _)| {
        let is_ours = matches!(held, Some((ours, _)) if std::ptr::eq(ours, resource));
        resource.is_locked_against(mode.writes()) && !is_ours
    }) {
        operands.clear();
        drop(held.take());
        // The rest of the copy may be for this very stream.
        let copy_lock = stream.unlocked(|| busy.lock_for_copy(mode.writes()))?;
        held = Some((std::ptr::from_ref(busy), copy_lock));
        begin(timeline, stream, operation)?;
        lock(accesses, operands);
    }
    if operands.iter().any(|(resource, ..)| resource.is_guarded_for_host()) {
        let reason = "the host holds a guard on a pinned buffer of this graph: drop it first";
        return Err(Error::in_use(reason));
    }
    Ok(())
}

/// Shows the operation to the log and to the tracer.
#[cold]
fn show<'a>(
    timeline: &'a Timeline,
    stream: &StreamLock<'_>,
    operation: &Operation<'_>,
    accesses: &[Access<'_>],
    waits: &Waits<'_>,
) -> Option<Box<Scope<'a>>> {
    log::trace!("{timeline}: operation {}: {}", stream.count, operation.name);
    let context = &timeline.context;
    if !context.tracer.is_on() {
        return None;
    }
    let track = (!timeline.is_capturing()).then_some(&timeline.track);
    if context.tracer.is_recording() && stream.unrecorded() + 1 >= TRACED_OPERATIONS_AN_EVENT {
        stream.want_event();
    }
    let tagged =
        |(resource, mode): (&'_ Resource, Mode)| Some((resource.tag.clone()?, mode.writes()));
    let traced = TracedOperation {
        name: format!("{:#}", operation.name),
        stream: stream.raw().clone(),
        count: stream.count,
        buffers: distinct(accesses).filter_map(tagged).collect(),
        waits: waits.traced(),
    };
    Some(Box::new(context.tracer.begin(&*context.driver, track, traced)))
}
