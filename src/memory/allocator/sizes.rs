//! The sizes that a device's allocator works in.

use std::ops::Range;

use crate::backend::Address;
use crate::config::AllocatorMode;
use crate::context::Context;

/// Blocks are multiples of this.
const GRAIN: usize = 512;
/// The driver's cost is by the chunk, whatever its size, but only a whole idle chunk can go back.
const MOST_PAGES_A_CHUNK: usize = 16;

#[derive(Clone, Copy)]
pub(in crate::memory) struct Sizes {
    pub(in crate::memory) mode: AllocatorMode,
    /// The most bytes in use.
    pub(in crate::memory) limit: u64,
    /// The unit in which memory is had from the driver.
    pub(in crate::memory) page: usize,
    /// The most that is mapped at once, and the least of a segment for large blocks.
    pub(super) chunk: usize,
    /// The limit in whole pages, and one more.
    pub(in crate::memory) span: usize,
}

impl Sizes {
    pub(super) const HEAPS: usize = 2;

    pub(super) fn new(context: &Context, mode: AllocatorMode) -> Self {
        let total = context.properties.total_memory;
        let limit = context.settings.memory_limit.map_or(total, |limit| limit.min(total));
        let page = match (mode, context.driver.capabilities().page_bytes) {
            (AllocatorMode::Separate, _) => 1,
            (_, Some(page)) => page,
            (_, None) => 1 << (total / 1024).clamp(GRAIN as u64, 2 << 20).ilog2(),
        };
        let pages = (limit as usize / page).min(isize::MAX as usize / page / 64);
        let chunk = (pages / 256).clamp(1, MOST_PAGES_A_CHUNK) * page;
        Self { mode, limit, page, chunk, span: (pages + 2) * page }
    }

    /// The most that may be reserved. Each heap may end in a part of a page.
    pub(super) fn most_reserved(&self) -> u64 {
        self.limit.saturating_add((Self::HEAPS * self.page) as u64)
    }

    #[inline]
    pub(in crate::memory) fn block(&self, bytes: usize) -> usize {
        match self.mode {
            AllocatorMode::Separate => bytes.max(1),
            _ => bytes.max(1).next_multiple_of(GRAIN),
        }
    }

    /// Small blocks lie apart from large ones, so that a long-lived scalar cannot pin a large hole.
    #[inline]
    pub(super) fn heap(&self, bytes: usize) -> usize {
        usize::from(!self.is_small(bytes))
    }

    #[inline]
    pub(in crate::memory) fn is_small(&self, bytes: usize) -> bool {
        bytes <= self.page / 32
    }

    /// The pages that `range` touches.
    pub(in crate::memory) fn pages_of(&self, range: &Range<Address>) -> Range<Address> {
        range.start / self.page * self.page..range.end.next_multiple_of(self.page)
    }
}
