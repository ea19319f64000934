//! The memory that a capture allocates. It belongs to the graph, and is reused within the capture.
//!
//! A capture lays its temporaries out by best fit: over [blocks](blocks) of the device's heaps, or in
//! a pool over [addresses of its own](pool). A temporary that the captured code drops is forgotten. The
//! graph holds and writes the memory as a whole, which orders each replay.

mod blocks;
mod pool;

use std::panic::Location;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use self::blocks::Blocks;
use self::pool::Area;
pub(crate) use self::pool::Pool;
use super::Cache;
use super::buffer::{Block, Origin, OwnedBlock};
use super::free_ranges::Past;
use crate::context::{Points, keep_latest};
use crate::error::Result;
use crate::order::{Access, Capture, Mode};

/// What memory is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lifetime {
    /// A buffer, which may outlive the capture.
    Buffer,
    /// The workspace or scratch memory of one operation.
    Operation,
}

/// The last uses on the capture's branches.
impl Past for Points {
    fn merge(&mut self, other: Self) {
        self.extend(other);
        keep_latest(self);
    }
}

pub(crate) struct Temporaries {
    capture: Arc<Capture>,
    cache: Arc<Cache>,
    /// `None` once the capture has ended.
    layout: Mutex<Option<Layout>>,
}

enum Layout {
    Blocks(Blocks),
    Area(Area),
}

/// The origin of one temporary.
struct Temporary {
    siblings: Weak<Temporaries>,
    /// The block that has its memory. In a pool there is one only once the capture has ended.
    whole: OnceLock<Arc<Block>>,
    /// The last write before it was allocated.
    inherited: Option<(u64, u64)>,
}

impl Temporaries {
    /// Call [`finish`](Self::finish), however the capture ends.
    pub(crate) fn new(
        capture: &Arc<Capture>,
        cache: &Arc<Cache>,
        pool: Option<&Arc<Pool>>,
    ) -> Result<Arc<Self>> {
        let layout = match pool {
            Some(pool) if cache.memory().allocator.has_pages() => {
                Layout::Area(Area::new(pool, capture)?)
            }
            _ => Layout::Blocks(Blocks::new(pool.cloned())),
        };
        let (capture, cache, layout) = (capture.clone(), cache.clone(), Mutex::new(Some(layout)));
        Ok(Arc::new(Self { capture, cache, layout }))
    }

    #[cold]
    pub(crate) fn alloc(
        self: &Arc<Self>,
        bytes: usize,
        lifetime: Lifetime,
        place: &'static Location<'static>,
    ) -> Result<OwnedBlock> {
        let memory = self.cache.memory();
        memory.context.check_awake()?;
        let bytes = memory.allocator.sizes.block(bytes);
        // The lock is not held while memory is recovered, which may drop temporaries.
        let is_in_area = matches!(*self.layout.lock(), Some(Layout::Area(_)));
        let block = match is_in_area {
            true => memory.allocator.or_out_of_memory(bytes, || self.alloc_in_area(bytes, place)),
            false => self.alloc_in_blocks(bytes, lifetime, place),
        };
        memory.allocator.trace();
        block.map(OwnedBlock::new)
    }

    /// Makes the graph hold a new temporary, whose bytes earlier ones have used until `earlier`.
    fn adopt(&self, block: &Arc<Block>, earlier: &Points) -> Result<()> {
        // Each replay overwrites such bytes, so they cannot be given values from outside the capture.
        let written = if earlier.is_empty() { 0..0 } else { block.range() };
        self.capture.adopt(&Access::new(block, Mode::Write, written), earlier)
    }

    /// Ends the allocations, and gives memory of their own to the buffers that are left. Call it before
    /// the capture is finished.
    pub(crate) fn finish(&self) -> Result<()> {
        let layout = self.layout.lock().take();
        match layout {
            Some(Layout::Area(area)) => area.finish(&self.capture),
            _ => Ok(()),
        }
    }
}

impl Origin for Temporary {
    fn recycle(&self, block: Arc<Block>) {
        // Every replay needs what was written from outside the capture, and so may another graph.
        let is_private =
            block.resource.holds() == 1 && block.history().last_write() == self.inherited;
        let siblings = self.siblings.upgrade().filter(|_| is_private);
        let forgotten = siblings.and_then(|siblings| {
            let mut layout = siblings.layout.lock();
            let (layout, uses) = (layout.as_mut()?, siblings.capture.forget(&block.resource)?);
            match layout {
                Layout::Blocks(blocks) => blocks.free(block.range(), uses),
                Layout::Area(area) => area.free(block.range(), uses),
            }
            Some(())
        });
        if forgotten.is_none() && block.resource.holds() > 0 {
            self.keep_contents(&block);
        }
    }

    fn keep_contents(&self, _block: &Block) {
        self.whole.get().inspect(|whole| whole.keep_contents());
    }

    fn free(&self, block: &Block) {
        self.whole.get().inspect(|whole| whole.history().merge(block.history()));
    }
}
