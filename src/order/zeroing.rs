//! Fills unwritten bytes before an operation can see them.
//!
//! # Note [Unwritten bytes]
//!
//! New memory holds what its last owner left. Each buffer knows which of its bytes are
//! [unwritten](super::unwritten), and each access says what it does with the [`OldValues`]. Where it needs
//! unwritten ones, a fill goes first, as an operation of its own. Where it replaces them they cost nothing.
//!
//! A buffer's record stays locked from before such a fill or write is queued until it is updated. So no other
//! thread takes bytes for written too early, or fills them too late, and a call that fails writes none.
//!
//! A replay needs the old values of all that its graph names, so the first one fills what is unwritten. The
//! buffers that the capture itself [allocates](super::used) are unwritten anew in each replay.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::{ptr, thread};

use smallvec::SmallVec;

use super::mode::{Mode, OldValues};
use super::operation::{EventTiming, Operation};
use super::resource::{Access, Resource};
use super::submit;
use super::unwritten::UnwrittenGuard;
use crate::backend::{Address, Pattern, RawStream};
use crate::context::{Context, Role, Timeline};
use crate::error::{Error, Result};

/// A write that finds more unwritten ranges than this zeroes them all, which bounds the record's size and
/// the fills of a later read.
const MOST_RANGES: usize = 256;

const EVERYTHING: Range<Address> = 0..Address::MAX;

/// The locked records of the buffers that an operation is about to write.
pub(super) struct FirstWrites<'a> {
    accesses: &'a [Access<'a>],
    /// Sorted by the resource's address.
    locked: SmallVec<[(&'a Resource, UnwrittenGuard<'a>); 2]>,
    was_panicking: bool,
}

impl<'a> FirstWrites<'a> {
    /// Queues the fills that must come before an operation on `timeline`.
    #[inline(never)]
    pub(super) fn prepare(timeline: &Arc<Timeline>, accesses: &'a [Access<'a>]) -> Result<Self> {
        let mut writes: SmallVec<[&Access<'_>; 4]> = SmallVec::new();
        for access in accesses.iter().filter(|access| access.resource.unwritten.is_any()) {
            if let Some(overwritten) = access.resource.unwritten.overwritten()
                && !overwritten.allows(access.mode, access.old_values)
                && !access.bytes.is_empty()
            {
                return Err(destroyed_by_replay(access));
            }
            if matches!(access.old_values, OldValues::Needed | OldValues::Destroyed) {
                zero(timeline, access, &mut access.resource.unwritten.lock(), &access.bytes)?;
            } else {
                writes.push(access);
            }
        }
        writes.sort_unstable_by_key(|access| ptr::from_ref(access.resource));
        let mut locked = SmallVec::new();
        for same in writes.chunk_by(|a, b| ptr::eq(a.resource, b.resource)) {
            let mut unwritten = same[0].resource.unwritten.lock();
            for access in same {
                if let Some(poison) = poison_for(access) {
                    fill(timeline, access, &unwritten.within(&access.bytes), poison)?;
                }
            }
            if unwritten.len() > MOST_RANGES {
                zero(timeline, same[0], &mut unwritten, &EVERYTHING)?;
            }
            locked.push((same[0].resource, unwritten));
        }
        Ok(Self { accesses, locked, was_panicking: thread::panicking() })
    }

    /// The operation is queued.
    #[inline(never)]
    pub(super) fn finish(&mut self) {
        for access in self.accesses {
            let address = ptr::from_ref(access.resource);
            if let Ok(index) = self.locked.binary_search_by_key(&address, |locked| locked.0) {
                self.locked[index].1.remove(&access.bytes);
            }
        }
    }
}

impl Drop for FirstWrites<'_> {
    /// A user's work that panics may have queued its writes.
    #[inline(never)]
    fn drop(&mut self) {
        if !self.was_panicking && thread::panicking() {
            self.finish();
        }
    }
}

#[cold]
fn destroyed_by_replay(access: &Access<'_>) -> Error {
    Error::capture(format!(
        "each replay of the graph that has allocated {} would destroy what this call writes: allocate inputs and state before the capture, or drop the graph first",
        access.resource.name()
    ))
}

/// The byte that checking mode puts first into the unwritten bytes that a user promises to write. Disjoint
/// accesses keep the poison of their allocation, as a fill would order them.
pub(super) fn poison_for(access: &Access<'_>) -> Option<u8> {
    if access.old_values == OldValues::Unspecified && access.mode != Mode::Disjoint {
        access.resource.context.poison()
    } else {
        None
    }
}

/// Zeroes all unwritten bytes of the resource of `access`, behind no other work than its own.
pub(crate) fn zero_unwritten(access: &Access<'_>) -> Result<()> {
    let resource = access.resource;
    if !resource.unwritten.is_any() {
        return Ok(());
    }
    on_new_stream(&resource.context, |timeline| {
        zero(timeline, access, &mut resource.unwritten.lock(), &EVERYTHING)
    })
}

fn zero(
    timeline: &Arc<Timeline>,
    access: &Access<'_>,
    unwritten: &mut UnwrittenGuard<'_>,
    bytes: &Range<Address>,
) -> Result<()> {
    fill(timeline, access, &unwritten.within(bytes), 0)?;
    unwritten.remove(bytes);
    Ok(())
}

/// Sets `parts` of the resource of `access` to `byte`: on `timeline`, if that is of the same device.
fn fill(
    timeline: &Arc<Timeline>,
    access: &Access<'_>,
    parts: &[Range<Address>],
    byte: u8,
) -> Result<()> {
    if parts.is_empty() {
        return Ok(());
    }
    let context = &access.resource.context;
    if !Arc::ptr_eq(context, &timeline.context) {
        return on_new_stream(context, |timeline| fill(timeline, access, parts, byte));
    }
    // Other readers are to wait for the fill alone, and not for the read that follows it.
    let timing = if access.mode == Mode::Read { EventTiming::Soon } else { EventTiming::Late };
    let write = Access { mode: Mode::Write, ..access.clone() };
    // SAFETY: unwritten bytes lie within their resource, which is declared.
    let work = |raw: &dyn RawStream| unsafe { fill_parts(raw, parts, byte) };
    submit::order(timeline, &fill_operation().recorded(timing), &[write], work).map(drop)
}

pub(super) fn fill_operation() -> Operation<'static> {
    Operation::named(&"fill of unwritten bytes")
}

/// # Safety
/// As for [`RawStream::fill`].
pub(super) unsafe fn fill_parts(
    raw: &dyn RawStream,
    parts: &[Range<Address>],
    byte: u8,
) -> Result<()> {
    // SAFETY: as above.
    parts
        .iter()
        .try_for_each(|part| unsafe { raw.fill(part.start, part.len(), Pattern::One(byte)) })
}

/// The work is not waited for, so a pooled stream would hold up the blocking copy that takes it next.
fn on_new_stream(
    context: &Arc<Context>,
    work: impl FnOnce(&Arc<Timeline>) -> Result<()>,
) -> Result<()> {
    let timeline = context.open_stream(0, Role::Private)?;
    let result = work(&timeline);
    context.streams.close(&timeline);
    result
}
