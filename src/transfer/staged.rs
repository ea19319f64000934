//! Copies between ordinary host memory and a device, through pinned slots.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use super::chunks::Chunks;
use super::direct::copy_once;
use super::memcpy;
use crate::backend::Address;
use crate::error::Result;
use crate::memory::{Block, Region};
use crate::order::{Point, Timeline};

lazy_static::lazy_static! {
    static ref NT_UP: usize = super::knob("K_NT_UP", 4096) << 10;
    static ref NT_DOWN: usize = super::knob("K_NT_DOWN", 4096) << 10;
}

/// Copies a chunk of a copy of `total` bytes.
fn move_chunk(dst: &mut [u8], src: &[u8], streaming: bool) {
    if streaming { memcpy::streaming(dst, src) } else { dst.copy_from_slice(src) }
}

/// Queues a copy of `src`, and returns once it has been read.
pub(crate) fn upload(timeline: &Arc<Timeline>, dst: Region<'_>, src: &[u8]) -> Result<()> {
    send(timeline, dst, src, true, || Ok(()))
}

pub(crate) fn upload_blocking(dst: Region<'_>, src: &[u8]) -> Result<()> {
    dst.block
        .memory
        .timelines
        .with_private(|timeline| send(timeline, dst, src, false, || timeline.synchronize()))
}

/// Runs `finish` while the slot of a copy that needs only one is still held.
fn send(
    timeline: &Arc<Timeline>,
    dst: Region<'_>,
    src: &[u8],
    record: bool,
    finish: impl FnOnce() -> Result<()>,
) -> Result<()> {
    timeline.admit(&[dst.access(true)])?;
    let memory = &dst.block.memory;
    let send_chunk = |range: Range<usize>, record| -> Result<Arc<Block>> {
        let slot = memory.slot(range.len())?;
        // SAFETY: the slot is ours and this long, and nothing is queued on it.
        let staged = unsafe { slice::from_raw_parts_mut(slot.address as *mut u8, range.len()) };
        move_chunk(staged, &src[range.clone()], src.len() >= *NT_UP);
        copy_once(timeline, dst.part(range.start, range.len()), slot.region(range.len()), record)?;
        Ok(slot)
    };
    let chunks = Chunks::new(memory, src.len());
    if chunks.is_single() {
        let _slot = send_chunk(0..src.len(), record)?;
        return finish();
    }
    let turn = dst.take_turn();
    chunks.share(|chunks| {
        while let Some(range) = chunks.next() {
            send_chunk(range, true)?;
        }
        Ok(())
    })?;
    drop(turn);
    finish()
}

pub(crate) fn download_blocking(dst: &mut [u8], src: Region<'_>) -> Result<()> {
    let memory = &src.block.memory;
    memory.timelines.with_private(|timeline| {
        timeline.admit(&[src.access(false)])?;
        let receiver = Receiver { timeline, src, dst: dst.as_mut_ptr() as Address };
        let chunks = Chunks::new(memory, dst.len());
        if chunks.is_single() {
            let fetched = receiver.fetch(memory.slot(dst.len())?, 0..dst.len(), false)?;
            timeline.synchronize()?;
            return receiver.deliver(fetched);
        }
        let _turn = src.take_turn();
        // One thread waits for the producer, without slots, and not the whole crew.
        src.block.history.pending(false).iter().try_for_each(Point::wait)?;
        chunks.share(|chunks| receiver.receive(chunks))
    })
}

/// A blocking download. `dst` is borrowed for its length, and is as long as `src`.
struct Receiver<'a> {
    timeline: &'a Arc<Timeline>,
    src: Region<'a>,
    dst: Address,
}

struct Fetched {
    slot: Arc<Block>,
    range: Range<usize>,
    arrival: Point,
}

impl Receiver<'_> {
    /// Asks for the next chunk before it empties the slot of the last one.
    fn receive(&self, chunks: &Chunks) -> Result<()> {
        let memory = &self.src.block.memory;
        let mut last: Option<Fetched> = None;
        while let Some(range) = chunks.next() {
            let slot = match memory.try_slot(range.len())? {
                Some(slot) => slot,
                None => {
                    last.take().map_or(Ok(()), |last| self.deliver(last))?;
                    memory.slot(range.len())?
                }
            };
            let next = self.fetch(slot, range, true)?;
            last.replace(next).map_or(Ok(()), |last| self.deliver(last))?;
        }
        last.map_or(Ok(()), |last| self.deliver(last))
    }

    fn fetch(&self, slot: Arc<Block>, range: Range<usize>, record: bool) -> Result<Fetched> {
        let part = self.src.part(range.start, range.len());
        let arrival =
            self.timeline.point(copy_once(self.timeline, slot.region(range.len()), part, record)?);
        Ok(Fetched { slot, range, arrival })
    }

    fn deliver(&self, Fetched { slot, range, arrival }: Fetched) -> Result<()> {
        arrival.wait()?;
        // SAFETY: the chunk has arrived in a slot that is ours. Its range is within `dst`, and was
        // handed to this thread alone.
        let (dst, staged) = unsafe {
            let dst = slice::from_raw_parts_mut((self.dst + range.start) as *mut u8, range.len());
            (dst, slice::from_raw_parts(slot.address as *const u8, range.len()))
        };
        move_chunk(dst, staged, self.src.bytes >= *NT_DOWN);
        Ok(())
    }
}
