//! A download that finds no room in the pinned pool, and that its caller does not wait for.
//!
//! It passes through slots like a blocking one, but callbacks empty them. A callback holds up its stream,
//! so the rounds of a long download take turns on two: while one's slots are emptied, the other's fill.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrayvec::ArrayVec;
use bytesize::ByteSize;

use super::memcpy::Method;
use super::pipeline::WINDOW;
use super::{Strided, is_ready, thread_pool};
use crate::backend::{ALIGNMENT, Address};
use crate::context::{Role, Timeline};
use crate::error::Result;
use crate::memory::{Block, Memory};
use crate::order::{Access, EventTiming, Mode, Operation, Target};
use crate::process::HeapBytes;

/// What a thread copies at a time.
const PIECE_BYTES: usize = 256 << 10;
/// The pages of one page table. The system maps them under one lock, so threads keep to different ones.
const PAGE_TABLE_BYTES: usize = 2 << 20;

struct HeapDownload<'a> {
    src: Strided<'a>,
    heap: Arc<HeapBytes>,
    slot_bytes: usize,
    helpers: usize,
}

/// Queues it, and gives the memory and the count on the stream after which that holds the values.
pub(super) fn download(
    memory: &Arc<Memory>,
    target: Target<'_>,
    src: Strided<'_>,
) -> Result<(Arc<HeapBytes>, u64)> {
    let heap = Arc::new(HeapBytes::new(src.bytes, ALIGNMENT)?);
    let slot_bytes = memory.pinned.slot_bytes().min(src.bytes).max(1);
    let mut slots = vec![memory.slot(slot_bytes, || is_ready(target, src.region, Mode::Read))?];
    while slots.len() < WINDOW.min(src.bytes.div_ceil(slot_bytes))
        && let Some(slot) = memory.try_slot(slot_bytes)?
    {
        slots.push(slot);
    }
    if slots.len() == 1 {
        log::warn!(
            "a download of {} is slow, as the pinned limit leaves no room: use a blocking copy or a PinnedBuffer",
            ByteSize(src.bytes as u64)
        );
    }
    let helpers = memory.context.settings.copy_threads;
    let download = HeapDownload { src, heap, slot_bytes, helpers };
    let mut other = None;
    let mut end = download.queue(target, &slots, &mut other);
    // Also after a failure: memory that another library orders is freed behind this stream alone.
    if let Some(other) = &other {
        let last = other.end();
        let join = Operation::named(&"download").after(&last).recorded(EventTiming::Now);
        end = end.and(target.wait_for_conflicts(join, &[]).map(|joined| joined.count));
        memory.context.streams.close(other);
    }
    Ok((download.heap, end?))
}

impl HeapDownload<'_> {
    /// Each round's slots belong to one stream: the first half to `target`, and the rest to a new `other`.
    /// Gives the last round's count on its stream.
    fn queue(
        &self,
        target: Target<'_>,
        slots: &[Arc<Block>],
        other: &mut Option<Arc<Timeline>>,
    ) -> Result<u64> {
        let region = self.src.region;
        let _lock = region.block.resource.lock_for_copy(false);
        let start = Operation::named(&"download").recorded(EventTiming::Soon);
        let start = target.wait_for_conflicts(start, &[region.access(Mode::Read)])?;
        if slots.len() > 1 {
            let other = other.insert(target.timeline.context.open_stream(0, Role::Private)?);
            let wait = Operation::named(&"download").after(&start);
            Target::internal(other).wait_for_conflicts(wait, &[])?;
        }
        let targets = [target].into_iter().chain(other.iter().map(Target::internal));
        let mut offset = 0;
        let mut count = 0;
        for (target, slots) in targets.zip(slots.chunks(slots.len().div_ceil(2))).cycle() {
            count = self.round(target, slots, &mut offset)?;
            if offset == self.src.bytes {
                break;
            }
        }
        Ok(count)
    }

    /// Queues the filling and emptying of `slots` with the bytes from `offset` on, which it advances.
    fn round(&self, target: Target<'_>, slots: &[Arc<Block>], offset: &mut usize) -> Result<u64> {
        let mut accesses = ArrayVec::<Access<'_>, WINDOW>::new();
        let mut pieces = Vec::new();
        for slot in slots {
            let bytes = self.slot_bytes.min(self.src.bytes - *offset);
            self.src.read(target, *offset, slot.region(bytes), EventTiming::Late)?;
            accesses.push(slot.region(bytes).access(Mode::Read));
            pieces.extend((0..bytes).step_by(PIECE_BYTES).map(|at| Piece {
                dst: self.heap.address() + *offset + at,
                src: slot.address + at,
                bytes: PIECE_BYTES.min(bytes - at),
            }));
            *offset += bytes;
            if *offset == self.src.bytes {
                break;
            }
        }
        pieces.sort_by_key(|piece| piece.dst % PAGE_TABLE_BYTES);
        let helpers = self.helpers.min(pieces.len().saturating_sub(1));
        let method = Method::for_download(self.src.bytes, helpers);
        let heap = self.heap.clone();
        let empty = move || {
            let _heap = heap;
            // SAFETY: this runs as a part of an operation that reads the slots. The heap is kept alive,
            // no other round has these bytes of it, and nothing reads them before all rounds are done.
            unsafe { copy_together(&pieces, method, helpers) };
        };
        let operation = Operation::named(&"copy from pinned memory to heap");
        let operation = operation.recorded(EventTiming::Now).may_block();
        target.submit(operation, &accesses, |raw| raw.callback(Box::new(empty))).map(|done| done.0)
    }
}

struct Piece {
    dst: Address,
    src: Address,
    bytes: usize,
}

/// # Safety
/// The pieces are host memory that nothing else writes, and their destinations are theirs alone.
unsafe fn copy_together(pieces: &[Piece], method: Method, helpers: usize) {
    let next = AtomicUsize::new(0);
    let work = || {
        while let Some(&Piece { dst, src, bytes }) = pieces.get(next.fetch_add(1, Relaxed)) {
            // SAFETY: as above, and this thread alone has taken the piece.
            unsafe {
                let dst = slice::from_raw_parts_mut(dst as *mut u8, bytes);
                method.copy(dst, slice::from_raw_parts(src as *const u8, bytes));
            }
        }
    };
    thread_pool::assist(helpers, &work, work);
}
