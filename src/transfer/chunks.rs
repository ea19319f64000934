//! How a staged copy is cut up and shared between threads.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::crew;
use crate::error::{Error, Result};
use crate::memory::Memory;

lazy_static::lazy_static! {
    static ref LEAST: usize = super::knob("K_LEAST", 256) << 10;
    static ref MOST: usize = super::knob("K_MOST", 2048) << 10;
}

/// Hands out the chunks of a copy. They are small at both ends, where the link or the cores would
/// otherwise wait for the other, and large in between, where a call's cost matters.
pub(super) struct Chunks {
    bytes: usize,
    threads: usize,
    most: usize,
    next: AtomicUsize,
    failure: OnceLock<Error>,
}

impl Chunks {
    pub(super) fn new(memory: &Memory, bytes: usize) -> Self {
        let threads = (memory.device.settings.copy_threads + 1).min(bytes / *LEAST).max(1);
        let most = memory.slot_bytes().min(*MOST);
        Self { bytes, threads, most, next: AtomicUsize::new(0), failure: OnceLock::new() }
    }

    pub(super) fn is_single(&self) -> bool {
        self.len_at(0) == self.bytes
    }

    fn len_at(&self, offset: usize) -> usize {
        let rest = self.bytes - offset;
        let share = (offset.min(rest) / self.threads.max(2)).max(*LEAST);
        (1 << share.ilog2()).min(self.most).min(rest)
    }

    pub(super) fn next(&self) -> Option<Range<usize>> {
        let advance = |offset| (offset < self.bytes).then(|| offset + self.len_at(offset));
        let start = self.next.fetch_update(Relaxed, Relaxed, advance).ok()?;
        Some(start..start + self.len_at(start))
    }

    /// Runs `work` on this thread and on helpers, until the chunks are gone or one fails.
    pub(super) fn share(self, work: impl Fn(&Self) -> Result<()> + Sync) -> Result<()> {
        crew::run(self.threads - 1, &|| {
            if let Err(error) = work(&self) {
                self.next.store(self.bytes, Relaxed);
                _ = self.failure.set(error);
            }
        });
        self.failure.into_inner().map_or(Ok(()), Err)
    }
}
