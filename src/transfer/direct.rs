//! Copies and fills of memory that devices reach by themselves.

use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;

use crate::backend::{Copy3d, MAX_PITCH, Pattern, Pitched, RawStream, Route};
use crate::error::{Error, Result};
use crate::memory::{Layout, Region};
use crate::order::{EventTiming, Operation, Point, Role, Timeline};

/// A copy's name in the log, which costs nothing until it is shown.
struct CopyName<'a>(Region<'a>, Region<'a>);

impl fmt::Display for CopyName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [to, from] =
            [self.0, self.1].map(|side| if side.block.is_pinned { "host" } else { "device" });
        write!(f, "copy of {} from {from} to {to}", ByteSize(self.0.bytes as u64))
    }
}

/// One copy as one operation. The caller has seen to it that the stream can reach both sides.
#[inline]
pub(super) fn copy_once(
    timeline: &Arc<Timeline>,
    dst: Region<'_>,
    src: Region<'_>,
    timing: EventTiming,
) -> Result<u64> {
    assert_eq!(dst.bytes, src.bytes);
    let name = CopyName(dst, src);
    let route = Route::new(dst.block.is_pinned, src.block.is_pinned);
    let accesses = &mut [dst.access(true).shared(true), src.access(false).shared(true)];
    let done = timeline.submit(Operation::named(&name).recorded(timing), accesses, |raw| {
        match dst.bytes {
            0 => Ok(()),
            // SAFETY: both regions are in bounds and declared.
            bytes => unsafe {
                raw.copy(Copy3d::contiguous(dst.address, src.address, bytes, route))
            },
        }
    });
    done.map(|(count, ())| count).inspect(|_| timeline.count_copy(route, dst.bytes as u64))
}

/// Copies on the stream's device, or between it and another one.
#[inline]
pub(crate) fn copy(timeline: &Arc<Timeline>, dst: Region<'_>, src: Region<'_>) -> Result<()> {
    let is_remote = |region: Region<'_>| {
        !region.block.is_pinned && !Arc::ptr_eq(&region.block.history.context, &timeline.context)
    };
    let (remote, local) = match (is_remote(dst), is_remote(src)) {
        (false, false) => return copy_once(timeline, dst, src, EventTiming::Soon).map(drop),
        (true, _) => (dst, src),
        (false, true) => (src, dst),
    };
    timeline.check_operands(&[
        remote.access(false).shared(!local.block.is_pinned),
        local.access(false),
    ])?;
    timeline.refuse_capture("it cannot hold a copy between devices")?;
    if remote.block.memory.is_shared_with(timeline.context.id())? {
        return copy_once(timeline, dst, src, EventTiming::Soon).map(drop);
    }
    let timelines = &remote.block.memory.timelines;
    let far = timelines.create(0, Role::Private)?;
    let sides = if is_remote(dst) { (&far, timeline) } else { (timeline, &far) };
    let result = copy_through_host(sides, dst, src).and_then(|()| {
        timeline.sequence(Operation::named(&"copy between devices").after(&far.end()), &mut [])
    });
    timelines.close(&far);
    result.map(|_: Point| ())
}

/// Each side's own device moves its half, through slots whose histories order the two.
fn copy_through_host(
    (writer, reader): (&Arc<Timeline>, &Arc<Timeline>),
    dst: Region<'_>,
    src: Region<'_>,
) -> Result<()> {
    let mut regions = [dst, src];
    regions.sort_by_key(|region| Arc::as_ptr(region.block));
    let _turns = regions.map(Region::lock_for_copy);
    let memory = &src.block.memory;
    for offset in (0..src.bytes).step_by(memory.slot_bytes()) {
        let bytes = memory.slot_bytes().min(src.bytes - offset);
        let slot = memory.slot(bytes)?;
        copy_once(reader, slot.region(bytes), src.part(offset, bytes), EventTiming::Now)?;
        copy_once(writer, dst.part(offset, bytes), slot.region(bytes), EventTiming::Now)?;
    }
    Ok(())
}

/// Copies between two matrices of elements of `size` bytes.
pub(crate) fn copy_rows(
    timeline: &Arc<Timeline>,
    (dst, to): (Region<'_>, Layout),
    (src, from): (Region<'_>, Layout),
    size: usize,
) -> Result<()> {
    if to.shape() != from.shape() || to.batch != from.batch {
        return Err(Error::invalid(format!(
            "shapes differ: the destination is {to}, the source {from}"
        )));
    } else if to.transposed != from.transposed {
        return Err(Error::unsupported(format!(
            "a copy cannot transpose: the destination is {to}, the source {from}"
        )));
    }
    let side = |region: Region<'_>, layout: Layout| Pitched {
        address: region.address,
        row_pitch: layout.row_stride.saturating_mul(size),
        batch_pitch: layout.batch_stride * size,
    };
    let bytes = if to.is_empty() || size == 0 { 0 } else { to.batch * to.rows * to.columns * size };
    let route = Route::new(dst.block.is_pinned, src.block.is_pinned);
    let copy = (bytes > 0).then(|| {
        let (width, Layout { rows, batch, .. }) = (to.columns * size, to);
        Copy3d { dst: side(dst, to), src: side(src, from), width, rows, batch, route }
    });
    if let Some(Copy3d { dst, src, rows: 2.., .. }) = copy
        && let pitch = dst.row_pitch.max(src.row_pitch)
        && pitch > MAX_PITCH
    {
        return Err(Error::overflow(format!("rows {pitch} bytes apart; the most is 2³¹ − 1")));
    }
    let name = format_args!("copy of {to}");
    let accesses = &mut [dst.access(true), src.access(false)];
    let done =
        timeline.submit(Operation::named(&name).recorded(EventTiming::Soon), accesses, |raw| {
            // SAFETY: each layout was checked against its region, and both are declared.
            copy.map_or(Ok(()), |copy| unsafe { raw.copy(copy.flattened()) })
        });
    done.map(|_| timeline.count_copy(route, bytes as u64))
}

/// Repeats `element` over `dst`, which holds a whole number of them.
pub(crate) fn fill(timeline: &Arc<Timeline>, dst: Region<'_>, element: &[u8]) -> Result<()> {
    let size = ByteSize(dst.bytes as u64);
    let name = format_args!("fill of {size}");
    let done =
        timeline.submit(Operation::named(&name), &mut [dst.access(true)], |raw| match dst.bytes {
            0 => Ok(()),
            // SAFETY: the region is in bounds and declared.
            _ => unsafe { repeat(raw, dst, element) },
        });
    done.map(drop)
}

unsafe fn repeat(raw: &dyn RawStream, dst: Region<'_>, element: &[u8]) -> Result<()> {
    let Region { address, bytes, block } = dst;
    let route = Route::new(block.is_pinned, block.is_pinned);
    let pattern = |word: &[u8]| match *word {
        [a, b, c, d] => Pattern::Four(u32::from_ne_bytes([a, b, c, d])),
        [a, b] => Pattern::Two(u16::from_ne_bytes([a, b])),
        _ => Pattern::One(word[0]),
    };
    let width = 1 << (address | element.len() | 4).trailing_zeros();
    let first = &element[..width];
    // SAFETY: every range below lies within `address..address + bytes`, and `width` divides `address`.
    unsafe {
        if element.chunks(width).all(|word| word == first) {
            return raw.fill(address, bytes / width, pattern(first));
        }
        // A backend repeats words only. So write one element, and double what is there.
        for (index, word) in element.chunks(width).enumerate() {
            raw.fill(address + index * width, 1, pattern(word))?;
        }
        let mut filled = element.len();
        while filled < bytes {
            let step = filled.min(bytes - filled);
            raw.copy(Copy3d::contiguous(address + filled, address, step, route))?;
            filled += step;
        }
    }
    Ok(())
}
