//! Whether a product is worth splitting, and how its scratch memory and launches are laid out.

use crate::backend::{GemmShape, Properties};

// As in the CUDA files.
const TILE: usize = 128;
const BLOCK: usize = 64;
const PATCH: usize = 64;
const LINE_INFO_BYTES: usize = 8;
pub(super) const PASS_THREADS: u32 = 256;
pub(super) const PRODUCT_THREADS: u32 = 384;
pub(super) const SHARED_BYTES: u32 = 220 << 10;

/// What padding may add to scratch memory beyond the size of the operands.
const SPARE_BYTES: usize = 62 << 20;

pub(super) struct Plan {
    /// The lines of a and of b, in whole eights.
    lines: [usize; 2],
    /// `k`, in whole blocks.
    depth: usize,
    pub(super) patches: u32,
    pub(super) thread_blocks: u32,
}

impl Plan {
    /// The plan, or the reason to leave the product to cuBLAS.
    pub(super) fn new(shape: &GemmShape, device: &Properties) -> Result<Self, &'static str> {
        let GemmShape { m, n, k, .. } = *shape;
        let (blocks, tiles) = (k.div_ceil(BLOCK), m.div_ceil(TILE) * n.div_ceil(TILE));
        if !is_faster([m, n, k], tiles, device) {
            return Err("splitting would be slower");
        }
        let count = |count: usize| {
            i32::try_from(count).map(i32::cast_unsigned).map_err(|_| "it has too many tiles")
        };
        let plan = Self {
            lines: [m, n].map(|lines| lines.next_multiple_of(8)),
            depth: blocks * BLOCK,
            patches: count((m.div_ceil(PATCH) + n.div_ceil(PATCH)) * blocks)?,
            thread_blocks: count(tiles)?.min(device.processors),
        };
        if plan.scratch_bytes() > (m + n) * k * size_of::<f32>() + SPARE_BYTES {
            return Err("padding would take too much scratch memory");
        }
        Ok(plan)
    }

    /// Where the halves of a and of b start, and the information on their lines.
    pub(super) fn offsets(&self) -> [usize; 4] {
        let [a, b] = self.lines.map(|lines| lines * self.depth * size_of::<f32>());
        [0, a, a + b, a + b + self.lines[0] * LINE_INFO_BYTES]
    }

    pub(super) fn info_bytes(&self) -> usize {
        (self.lines[0] + self.lines[1]) * LINE_INFO_BYTES
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        self.offsets()[2] + self.info_bytes()
    }
}

/// Compares an estimate of our time with the least that cuBLAS can take, in microseconds. The rates
/// are those of one Hopper multiprocessor, as `bench gemm` measures them.
fn is_faster([m, n, k]: [usize; 3], tiles: usize, device: &Properties) -> bool {
    const LAUNCHES: f64 = 12.0;
    const PER_BLOCK: f64 = 1.2;
    const PER_TILE: f64 = 3.0;
    const FULL_FLOPS: f64 = 0.39e6;
    /// The operands are read twice and written once, at this share of the peak bandwidth.
    const PASS_EFFICIENCY: f64 = 0.7;

    let bandwidth = device.peak_bandwidth.unwrap_or(2_000_000_000_000) as f64 / 1e6;
    let pass = 3.0 * 4.0 * (m + n) as f64 * k as f64 / (PASS_EFFICIENCY * bandwidth);
    let waves = tiles.div_ceil(device.processors as usize) as f64;
    let split = LAUNCHES + pass + waves * (k.div_ceil(BLOCK) as f64 * PER_BLOCK + PER_TILE);
    let full = 2.0 * m as f64 * n as f64 * k as f64 / (FULL_FLOPS * f64::from(device.processors));
    split < full
}
