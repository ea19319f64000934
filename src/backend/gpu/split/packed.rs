//! The packed product of `packed.cu`: a pass that splits the operands into scratch memory, the
//! product of the halves, and the fused product for whatever that doubts.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::Launcher;
use super::arguments::Operand;
use super::fused::Fused;
use super::panels::{BLOCK, COUNTS_BYTES, DOUBT_BYTES, LINE_INFO_BYTES, Panels};
use super::part::Part;
use super::schedule::{MOST_SLICED, SLICE_BYTES, Schedule, tiles};
use super::variant::{MOST_RANKS, Variant, resident_clusters};
use crate::backend::gpu::kernels::Loaded;
use crate::backend::{Address, GemmCall, GemmShape, Grid, RawAccess};
use crate::error::Result;

// As in the CUDA files.
const GROUP: usize = 32;
const SPAN: usize = 512;
const PACK_THREADS: u32 = 256;
const PACK_SHARED_BYTES: usize = 73 << 10;
/// The thread blocks of the pass that fit on a multiprocessor.
const PASSES_AT_ONCE: usize = 2;
const PRODUCT_THREADS: u32 = 512;
pub(super) const MIRRORED: &[(&str, usize)] = &[
    ("sizeof(Packed)", size_of::<Halves>()),
    ("sizeof(LineInfo)", LINE_INFO_BYTES),
    ("sizeof(Doubt)", DOUBT_BYTES),
    ("sizeof(Doubts)", COUNTS_BYTES + DOUBT_BYTES),
    ("sizeof(Schedule)", size_of::<Schedule>()),
    ("sizeof(Sums)", SLICE_BYTES),
    ("Doubts::MOST_SLICED", MOST_SLICED),
    ("BLOCK", BLOCK),
    ("GROUP", GROUP),
    ("SPAN", SPAN),
    ("MOST_RANKS", MOST_RANKS),
    ("PACK_SHARED_BYTES", PACK_SHARED_BYTES),
    ("PACK_THREADS", PACK_THREADS as usize),
    ("PRODUCT_THREADS", PRODUCT_THREADS as usize),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Packed {
    /// A thread block stays on each.
    pub(super) processors: usize,
    pub(super) panels: Panels,
    /// Then A's halves serve as B's too, and only the tiles on and below the diagonal are computed.
    pub(super) is_symmetric: bool,
}

/// `Packed` of `halves.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Halves {
    operand: Operand,
    halves: Address,
    info: Address,
}

impl Packed {
    /// The most that it can use within so many bytes, or else the least that it needs.
    pub(super) fn scratch_bytes(&self, shape: &GemmShape, within: usize) -> usize {
        self.panels.within(within, shape, self.is_symmetric).bytes(shape, self.is_symmetric)
    }

    /// # Safety
    /// As for [`Split::run`](super::Split::run), with the programs of [`Variant::Packed`] and [`Variant::Redo`].
    pub(super) unsafe fn run(
        &self,
        launcher: &Launcher<'_>,
        programs: &[Arc<Loaded>],
        whole: &Part<'_>,
        scratch: RawAccess,
    ) -> Result<()> {
        let shape = whole.shape();
        let panels = self.panels.within(scratch.bytes, &shape, self.is_symmetric);
        let places = panels.offsets(&shape, self.is_symmetric).map(|at| scratch.address + at);
        let mut held = [Operand::zeroed(); 2];
        for index in 0..shape.batch {
            let call = whole.call;
            let [a, b, c] = [(call.a, shape.a), (call.b, shape.b), (call.c, shape.c)]
                .map(|(first, operand)| first + index * operand.batch_stride * size_of::<f32>());
            let call = &GemmCall { shape: GemmShape { batch: 1, ..call.shape }, a, b, c, ..*call };
            for part in panels.parts(&Part { call, ..whole.clone() }, self.is_symmetric) {
                // SAFETY: a part stays within the operands, and its panels within the scratch memory.
                unsafe { self.run_part(launcher, programs, &part, places, &mut held) }?;
            }
        }
        Ok(())
    }

    /// `held` has the panels that are packed at `places` already.
    unsafe fn run_part(
        &self,
        launcher: &Launcher<'_>,
        programs: &[Arc<Loaded>],
        part: &Part<'_>,
        [a_halves, b_halves, a_info, b_info, slices, doubts, _]: [Address; 7],
        held: &mut [Operand; 2],
    ) -> Result<()> {
        let is_on_diagonal = self.is_symmetric && part.rows == part.columns;
        let [a, b] = part.operands();
        let a = Halves { operand: a, halves: a_halves, info: a_info };
        let b = Halves { operand: b, halves: b_halves, info: b_info };
        let mut new = [Halves::zeroed(); 2];
        for (at, halves) in [a, b].into_iter().enumerate().take(2 - usize::from(is_on_diagonal)) {
            if held[at] != halves.operand {
                held[at] = halves.operand;
                new[at] = halves;
            }
        }
        let b = if is_on_diagonal { a } else { b };

        let k = part.depth.len();
        let blocks = k.div_ceil(BLOCK);
        let span_blocks = match k.div_ceil(SPAN) {
            spans @ ..=MOST_RANKS => blocks.div_ceil(spans),
            spans => blocks.div_ceil(spans.next_multiple_of(MOST_RANKS)),
        };
        let ranks = blocks.div_ceil(span_blocks).min(MOST_RANKS);
        // The pass also clears the list of doubts, so it runs even with nothing to pack.
        let groups: usize = new.iter().map(|halves| halves.operand.lines.div_ceil(GROUP)).sum();
        let groups = groups.max(1);
        let turns = groups.div_ceil(PASSES_AT_ONCE * resident_clusters(self.processors, ranks));
        let pass = Grid::new([(groups.div_ceil(turns) * ranks) as u32, 1, 1], [PACK_THREADS, 1, 1])
            .with_shared_memory(PACK_SHARED_BYTES as u32);
        let tiles = tiles([part.rows.len(), part.columns.len()], is_on_diagonal);
        let schedule =
            Schedule::new(part, self.panels.tail, blocks, is_on_diagonal, self.processors);
        let product =
            Grid::new([schedule.count.min(self.processors as u32), 1, 1], [PRODUCT_THREADS, 1, 1])
                .with_shared_memory(Variant::Packed.shared_bytes() as u32);
        let [pack, multiply] = [0, 1].map(|at| &*programs[0].functions[at]);
        let [a, b, new_a, new_b] = [&a, &b, &new[0], &new[1]].map(bytes_of);
        let [k, list] = [&k, &doubts].map(bytes_of);
        // SAFETY: these are the kernels' arguments, and the caller vouches for the memory.
        unsafe {
            launcher.launch(
                pack,
                pass,
                ranks,
                [new_a, new_b, k, list, bytes_of(&(ranks as u32)), bytes_of(&(span_blocks as u32))],
            )?;
            launcher.launch(
                multiply,
                product,
                1,
                [a, b, k, bytes_of(&part.output()), bytes_of(&schedule), list, bytes_of(&slices)],
            )?;
            Fused::redo(launcher, &programs[1], tiles, self.processors, part, doubts)
        }
    }
}
