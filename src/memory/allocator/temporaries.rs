//! The memory that a capture allocates. It belongs to the graph, and is reused within the capture.

use std::panic::Location;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::cache::{Cache, size_class};
use crate::error::Result;
use crate::memory::buffer::{Block, Origin, OwnedBlock, Part};
use crate::order::{Access, Capture};

/// The blocks that the captured code has dropped, by size. Drop this when the capture ends.
#[derive(Default)]
pub(crate) struct Temporaries(Mutex<FxHashMap<usize, Vec<Arc<Block>>>>);

/// The origin of one temporary, which is a part that covers a whole block of a cache.
struct Temporary {
    whole: Part,
    siblings: Weak<Temporaries>,
}

impl Temporaries {
    #[cold]
    pub(crate) fn alloc(
        self: &Arc<Self>,
        capture: &Capture,
        cache: &Arc<Cache>,
        bytes: usize,
        place: &'static Location<'static>,
    ) -> Result<OwnedBlock> {
        let dropped = self.0.lock().get_mut(&size_class(bytes)).and_then(Vec::pop);
        if let Some(block) = dropped {
            return Ok(OwnedBlock::new(block));
        }
        let whole = cache.alloc(bytes, place)?.into_shared();
        let origin = Temporary { whole: Part(whole.clone()), siblings: Arc::downgrade(self) };
        let block = whole.part(0..whole.bytes, whole.resource.tag.clone(), Arc::new(origin));
        capture.adopt(&Access::exclusive(&block))?;
        Ok(OwnedBlock::new(block))
    }
}

impl Origin for Temporary {
    fn recycle(&self, block: Arc<Block>) {
        // Every replay needs what was written from outside the capture, and so may another graph.
        let is_private = || {
            block.resource.holds() == 1
                && block.history().last_write() == self.whole.0.history().last_write()
        };
        if let Some(siblings) = self.siblings.upgrade().filter(|_| is_private()) {
            siblings.0.lock().entry(block.bytes).or_default().push(block);
        }
    }

    fn free(&self, block: &Block) {
        self.whole.free(block);
    }
}
