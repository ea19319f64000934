//! The fused product of `fused.cu`, which splits the operands on their way to the tensor cores.

use bytemuck::{Pod, Zeroable, bytes_of};

use super::Launcher;
use super::arguments::Operand;
use super::part::Part;
use super::variant::{Instructions, PERSISTENT_PARTS, TILE, Variant, WIDE_PITCH};
use crate::backend::gpu::kernels::Loaded;
use crate::backend::gpu::vendor::driver::TensorMap;
use crate::backend::{Address, GemmShape, Grid};
use crate::error::Result;

/// The entries of k in a stage.
pub(super) const BLOCK: usize = 32;
const THREADS: u32 = 512;
/// The persistent product has this many more.
const STORERS: u32 = 128;
/// The most that one of its thread blocks takes.
pub(super) const MOST_TILES: usize = 512;
/// Longer runs of tiles save next to nothing more.
const LONGEST_RUN: usize = 32;
pub(super) const MIRRORED: &[(&str, usize)] = &[
    ("sizeof(Source)", size_of::<Source>()),
    ("sizeof(Work)", size_of::<Work>()),
    ("sizeof(Maps)", size_of::<[TensorMap; 2]>()),
    ("sizeof(WideStage)", BLOCK * WIDE_PITCH * size_of::<f32>()),
    ("BLOCK", BLOCK),
    ("THREADS - PERSISTENT * STORERS", THREADS as usize),
];
pub(super) const MIRRORED_IF_PERSISTENT: &[(&str, usize)] = &[
    ("STORERS", STORERS as usize),
    ("Handover::MOST_TILES", MOST_TILES),
    ("AHEAD", PERSISTENT_PARTS),
];
/// The second-level cache of a Hopper GPU.
const CACHE_BYTES: usize = 50 << 20;

/// How a product is cut into the pieces that thread blocks take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fused {
    pub(super) instructions: Instructions,
    /// A tile has this many lines of the narrow operand, and [`TILE`] of the wide one.
    pub(super) width: usize,
    pub(super) wide_is_b: bool,
    /// k is divided among this many thread blocks of a cluster,
    pub(super) ranks: usize,
    /// and among this many clusters.
    pub(super) clusters: usize,
    /// Or k is not divided, and each thread block takes many tiles.
    pub(super) persistence: Option<Persistence>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Persistence {
    /// A thread block stays on each.
    pub(super) processors: usize,
    /// It takes this many neighbours along the wide operand one after another.
    pub(super) run: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Source {
    operand: Operand,
    transport: u32,
    along_k: u16,
    is_streamed: u16,
}

/// `Work` of `sweep.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Work {
    sources: [Source; 2],
    scratch: Address,
    tiles: [u32; 2],
    k: u32,
    batch: u32,
    slice_depth_or_run: u32,
    ranks: u32,
    clusters: u32,
    wide_is_b: u32,
}

impl Fused {
    pub(super) fn variant(&self) -> Variant {
        let Self { instructions, width, .. } = *self;
        match self.persistence {
            Some(_) => Variant::Persistent { width },
            None => Variant::Fused { instructions, width },
        }
    }

    /// Along the wide operand, and along the narrow one.
    pub(super) fn tiles(&self, shape: &GemmShape) -> [usize; 2] {
        let (wide, narrow) = if self.wide_is_b { (shape.n, shape.m) } else { (shape.m, shape.n) };
        [wide.div_ceil(TILE), narrow.div_ceil(self.width)]
    }

    /// About how many tiles of one matrix are computed. A symmetric product has no need of those above the diagonal.
    pub(super) fn needed_tiles(&self, shape: &GemmShape, is_symmetric: bool) -> usize {
        let [wide, narrow] = self.tiles(shape);
        if is_symmetric { (wide * narrow + narrow).div_ceil(2) } else { wide * narrow }
    }

    /// The blocks of k that a thread block takes.
    pub(super) fn slice_blocks(&self, shape: &GemmShape) -> usize {
        shape.k.div_ceil(BLOCK).div_ceil(self.ranks * self.clusters)
    }

    /// The grid.
    pub(super) fn blocks(&self, shape: &GemmShape) -> [usize; 3] {
        let of_matrix: usize = self.runs(shape).iter().product();
        let Some(Persistence { processors, run }) = self.persistence else {
            return [of_matrix * self.ranks, self.clusters, shape.batch];
        };
        let runs = of_matrix * shape.batch;
        [runs.div_ceil(MOST_TILES / run).next_multiple_of(processors).min(runs), 1, 1]
    }

    /// As [`Self::tiles`], with each run of the persistent product counted as one.
    pub(super) fn runs(&self, shape: &GemmShape) -> [usize; 2] {
        let [wide, narrow] = self.tiles(shape);
        [wide.div_ceil(self.persistence.map_or(1, |it| it.run)), narrow]
    }

    /// The ways to compute the same tiles persistently. A run needs each tile to find its parts in the same places.
    pub(super) fn persistent(
        self,
        shape: &GemmShape,
        processors: usize,
    ) -> impl Iterator<Item = Self> {
        let has_runs = PERSISTENT_PARTS.is_multiple_of(self.slice_blocks(shape));
        let longest = if has_runs { self.tiles(shape)[0].min(LONGEST_RUN) } else { 1 };
        (1..=longest)
            .map(move |run| Self { persistence: Some(Persistence { processors, run }), ..self })
    }

    /// For the subtotals of the clusters.
    pub(super) fn scratch_bytes(&self, shape: &GemmShape) -> usize {
        match self.clusters {
            1 => 0,
            clusters => {
                clusters * shape.batch * shape.m * shape.n.next_multiple_of(4) * size_of::<f64>()
            }
        }
    }

    /// # Safety
    /// As for [`Split::run`](super::Split::run), with the program of [`Self::variant`].
    pub(super) unsafe fn run(
        &self,
        launcher: &Launcher<'_>,
        program: &Loaded,
        part: &Part<'_>,
        scratch: Address,
    ) -> Result<()> {
        let shape @ GemmShape { m, n, batch, .. } = part.shape();
        let blocks = self.blocks(&shape).map(|count| count as u32);
        // SAFETY: the caller vouches for the memory. The subtotals are written before they are read.
        unsafe {
            let work = self.launch(launcher, program, self.variant(), blocks, part, scratch)?;
            if self.clusters == 1 {
                return Ok(());
            }
            let output = part.output();
            let arguments = [bytes_of(&work), bytes_of(&output)];
            launcher.launch(
                &*program.functions[1],
                Grid::linear(batch * m * n.next_multiple_of(4)),
                1,
                arguments,
            )
        }
    }

    /// Computes those of the part's `tiles` that the packed product has listed at `doubts`.
    ///
    /// # Safety
    /// As for [`Split::run`](super::Split::run), with the program of [`Variant::Redo`].
    pub(super) unsafe fn redo(
        launcher: &Launcher<'_>,
        program: &Loaded,
        tiles: usize,
        processors: usize,
        part: &Part<'_>,
        doubts: Address,
    ) -> Result<()> {
        // A single doubt holds the stream up for as long as its tile takes, so two thread blocks share each.
        let ranks = part.depth.len().div_ceil(BLOCK).min(2).min(processors);
        let (instructions, width) = Variant::Redo.instructions_and_width();
        let plan =
            Self { instructions, width, wide_is_b: true, ranks, clusters: 1, persistence: None };
        let blocks = (tiles.min(processors / ranks) * ranks) as u32;
        // SAFETY: as above.
        unsafe { plan.launch(launcher, program, Variant::Redo, [blocks, 1, 1], part, doubts) }
            .map(drop)
    }

    unsafe fn launch(
        &self,
        launcher: &Launcher<'_>,
        program: &Loaded,
        variant: Variant,
        blocks: [u32; 3],
        part: &Part<'_>,
        scratch: Address,
    ) -> Result<Work> {
        let shape = &part.shape();
        let [a, b] = part.operands();
        let (wide, narrow) = if self.wide_is_b { (b, a) } else { (a, b) };
        let is_read_once = self.tiles(shape)[1] == 1 && (shape.batch == 1 || wide.batch_step > 0);
        let bytes = (wide.lines * shape.k).saturating_mul(shape.batch * size_of::<f32>());
        let mut wide = self.source(wide, shape, TILE, WIDE_PITCH);
        wide.0.is_streamed = (is_read_once && bytes > CACHE_BYTES).into();
        let narrow = self.source(narrow, shape, self.width, self.width);
        let work = Work {
            sources: [wide.0, narrow.0],
            scratch,
            tiles: self.runs(shape).map(|count| count as u32),
            k: shape.k as u32,
            batch: shape.batch as u32,
            slice_depth_or_run: self
                .persistence
                .map_or(self.slice_blocks(shape) * BLOCK, |it| it.run)
                as u32,
            ranks: self.ranks as u32,
            clusters: self.clusters as u32,
            wide_is_b: self.wide_is_b.into(),
        };
        let threads = THREADS + if self.persistence.is_some() { STORERS } else { 0 };
        let grid =
            Grid::new(blocks, [threads, 1, 1]).with_shared_memory(variant.shared_bytes() as u32);
        let output = part.output();
        let maps = [wide.1, narrow.1];
        let arguments = [bytes_of(&work), bytes_of(&output), bytes_of(&maps)];
        // SAFETY: these are the kernel's arguments, and it stays within the operands and the scratch memory.
        unsafe { launcher.launch(&*program.functions[0], grid, self.ranks, arguments) }?;
        Ok(work)
    }

    /// How an operand gets into a stage of `lines` lines, or of `pitch` entries for each k. The result
    /// of the product is the same for each way.
    fn source(
        &self,
        operand: Operand,
        shape: &GemmShape,
        lines: usize,
        pitch: usize,
    ) -> (Source, TensorMap) {
        const BY_WORDS: u32 = 0;
        const BY_CHUNKS: u32 = 1;
        const BY_TENSOR_MAP: u32 = 2;
        let along_k = operand.k_step == 1;
        let (row_step, sizes, boxes) = if along_k {
            (operand.line_step, [shape.k, operand.lines], [BLOCK, lines])
        } else {
            (operand.k_step, [operand.lines, shape.k], [pitch, BLOCK])
        };
        let strides = [row_step, operand.batch_step].map(|step| step * size_of::<f32>());
        let is_aligned = (operand.values | strides[0] | strides[1]).is_multiple_of(16);
        let batch = if operand.batch_step == 0 { 1 } else { shape.batch };
        let map = (is_aligned && self.instructions == Instructions::Hopper).then(|| {
            let sizes = [sizes[0], sizes[1], batch].map(|size| size as u64);
            let boxes = [boxes[0] as u32, boxes[1] as u32, 1];
            TensorMap::new(operand.values, sizes, strides.map(|bytes| bytes as u64), boxes, along_k)
        });
        let transport = match map {
            Some(Some(_)) => BY_TENSOR_MAP,
            None if is_aligned => BY_CHUNKS,
            _ => BY_WORDS,
        };
        (
            Source { operand, transport, along_k: along_k.into(), is_streamed: 0 },
            map.flatten().unwrap_or(TensorMap::zeroed()),
        )
    }
}
