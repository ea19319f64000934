//! Estimates of a product's time, in microseconds.
//!
//! The constants are fitted to the times of plans on an H200.
//! They only have to rank plans: a wrong one costs speed, never accuracy.

use super::{Machine, Plan};
use crate::backend::gpu::split::fused::Fused;
use crate::backend::gpu::split::packed::Packed;
use crate::backend::gpu::split::panels;
use crate::backend::gpu::split::schedule::{self, SLICE_BYTES};
use crate::backend::gpu::split::variant::{
    Instructions, PERSISTENT_PARTS, TILE, resident_clusters,
};
use crate::backend::{GemmShape, Operand};

// The fused product. A block of k takes a fixed time and some for each narrow line.
const LAUNCH: f64 = 0.3;
const BLOCK_AT_LEAST: f64 = 0.33;
const BLOCK: f64 = 0.226;
const LINE: f64 = 0.00656;
const AMPERE_BLOCK: f64 = 0.4;
const AMPERE_LINE: f64 = 0.013;
/// For each line that is not aligned to 16 bytes, and so is copied by words.
const UNALIGNED_LINE: f64 = 0.0016;
/// The share of the memory's bandwidth that it reaches.
const SWEEP_SHARE: f64 = 0.86;
/// Storing 128 entries of a tile, where C's rows are aligned and where they are not.
const STORE: [f64; 2] = [0.0265, 0.043];
/// Starting a tile; the barriers of a cluster.
const TILE_START: f64 = 3.4;
const CLUSTER: f64 = 1.2;
/// The kernel `total`: its launch, which costs the host too, each megabyte that it reads, and each subtotal of an entry.
const TOTAL: f64 = 2.0;
const TOTAL_MEGABYTE: f64 = 0.55;
const TOTAL_CLUSTER: f64 = 0.027;

// The persistent product: its launch, and handing each tile over.
const PERSISTENT_LAUNCH: f64 = 2.2;
const PERSISTENT_TILE: f64 = 1.0;
/// The least for a block whose wide lines are copied by words.
const PERSISTENT_UNALIGNED: f64 = 0.9;
/// What a block saves for each narrow line that is split already.
const SPLIT_LINE: f64 = 0.002;
/// As [`STORE`], for the storers.
const DRAIN: [f64; 2] = [0.02, 0.022];

// The packed product. Its first pass reaches this share of the memory's bandwidth.
const PACKED_LAUNCHES: f64 = 3.0;
const PASS_SHARE: f64 = 0.69;
/// It takes this many times as long for an operand that is not aligned.
const UNALIGNED_PASS: f64 = 1.25;
const PACKED_BLOCK: f64 = 0.97;
const PACKED_TILE: f64 = 2.2;
/// Its storers wait this long for each tile to be handed over.
const HANDOVER: f64 = 1.9;
/// Leaving a slice's sums in memory, and reading each pair back.
const JOIN: f64 = 2.0;
const JOIN_PAIR: f64 = 11.0;

/// For a thread block of the fused product that finds its tile above the diagonal. It has not been fitted.
const SKIPPED_TILE: f64 = 1.9;

pub(super) fn of(plan: &Plan, shape: &GemmShape, is_symmetric: bool, machine: &Machine) -> f64 {
    match plan {
        Plan::Fused(fused @ Fused { persistence: Some(persistence), .. }) => {
            of_persistent(fused, persistence.run, shape, is_symmetric, machine)
        }
        Plan::Fused(fused) => of_fused(fused, shape, is_symmetric, machine),
        Plan::Packed(packed) => of_packed(packed, shape, machine),
    }
}

fn of_packed(packed: &Packed, shape: &GemmShape, machine: &Machine) -> f64 {
    let Packed { panels, is_symmetric, .. } = *packed;
    let GemmShape { m, n, k, batch, .. } = *shape;
    let [strips, across, layers] = [(m, panels.rows), (n, panels.columns), (k, panels.depth)]
        .map(|(size, most)| size.div_ceil(most) as f64);
    // B is packed anew for each strip of rows, unless one panel holds all its columns.
    let passes_over_b = match is_symmetric {
        true => 0.0,
        false if across > 1.0 => strips,
        false => 1.0,
    };
    let [of_a, of_b] = [(shape.a, m), (shape.b, n)].map(|(operand, lines)| {
        lines as f64 * if is_aligned(operand) { 1.0 } else { UNALIGNED_PASS }
    });
    let moved = 8.0 * (of_a + passes_over_b * of_b) * k as f64;
    // How many panels there are of each size: the full ones, and the last.
    let sizes = |size: usize, most: usize| [(size / most, most), (1, size % most)];
    let sliced = panels.tail.map_or(0, |tail| tail.tiles(shape));
    let mut waves = 0.0;
    for (down, rows) in sizes(m, panels.rows) {
        for (across, columns) in sizes(n, panels.columns) {
            let tiles = schedule::tiles([rows, columns], is_symmetric && rows == columns);
            let whole = tiles.saturating_sub(sliced);
            waves += (down * across) as f64 * whole.div_ceil(machine.processors) as f64;
        }
    }
    let blocks = k.div_ceil(panels::BLOCK) as f64 / layers;
    let drain = HANDOVER + drain(TILE, shape, is_symmetric);
    let tile = drain.max(PACKED_TILE + PACKED_BLOCK * blocks);
    let tail = panels.tail.map_or(0.0, |tail| {
        let rounds = (sliced * tail.slices).div_ceil(machine.processors) as f64;
        let slice = PACKED_TILE + PACKED_BLOCK * (blocks / tail.slices as f64).ceil();
        let join = JOIN + JOIN_PAIR * tail.slices.div_ceil(2) as f64;
        // The last join has the time of a whole tile, if one follows.
        let last = if waves > 0.0 { (join + drain - tile).max(0.0) } else { join };
        let moving = (2 * sliced * tail.slices * SLICE_BYTES) as f64 / machine.bandwidth;
        slice + (rounds - 1.0) * slice.max(join + drain) + last + moving
    });
    let launches = strips * across * layers * (PACKED_LAUNCHES + drain);
    let packing = moved / (PASS_SHARE * machine.bandwidth);
    batch as f64 * (launches + packing + layers * (waves * tile + tail))
}

/// Storing a tile of [`TILE`] by `width` entries.
fn drain(width: usize, shape: &GemmShape, is_symmetric: bool) -> f64 {
    by_alignment(DRAIN, shape) * width as f64 * if is_symmetric { 2.0 } else { 1.0 }
}

/// To 16 bytes, in each of its rows.
fn is_aligned(operand: Operand) -> bool {
    operand.stride.is_multiple_of(4)
}

fn by_alignment([aligned, other]: [f64; 2], shape: &GemmShape) -> f64 {
    if (shape.c.stride | shape.n).is_multiple_of(4) { aligned } else { other }
}

fn of_persistent(
    fused: &Fused,
    run: usize,
    shape: &GemmShape,
    is_symmetric: bool,
    machine: &Machine,
) -> f64 {
    let runs = fused.runs(shape).iter().product::<usize>() * shape.batch;
    let blocks = fused.slice_blocks(shape);
    let drain = drain(fused.width, shape, is_symmetric);
    let tile = PERSISTENT_TILE + drain.max(blocks as f64 * of_block(fused, shape));
    let with_parts = run.saturating_sub(PERSISTENT_PARTS.div_ceil(blocks));
    let of_run = run as f64 * tile - SPLIT_LINE * (with_parts * blocks * fused.width) as f64;
    let computing = runs.div_ceil(machine.processors) as f64 * of_run;
    PERSISTENT_LAUNCH + drain + overlapped(computing, shape, machine)
}

/// One block of k in a sweep.
fn of_block(fused: &Fused, shape: &GemmShape) -> f64 {
    let width = fused.width as f64;
    let (wide, narrow) = if fused.wide_is_b { (shape.b, shape.a) } else { (shape.a, shape.b) };
    let unaligned = |operand: Operand, lines: f64| if is_aligned(operand) { 0.0 } else { lines };
    let block = UNALIGNED_LINE * (unaligned(wide, TILE as f64) + unaligned(narrow, width))
        + match fused.instructions {
            Instructions::Hopper => BLOCK_AT_LEAST.max(BLOCK + LINE * width),
            Instructions::Ampere => AMPERE_BLOCK + AMPERE_LINE * width,
        };
    let is_slow = fused.persistence.is_some() && !is_aligned(wide);
    if is_slow { block.max(PERSISTENT_UNALIGNED) } else { block }
}

/// The longer of a sweep's computing and its reading, and a little more where they are close.
fn overlapped(computing: f64, shape: &GemmShape, machine: &Machine) -> f64 {
    let reading = moving(shape, machine) / SWEEP_SHARE;
    (computing.powi(8) + reading.powi(8)).sqrt().sqrt().sqrt()
}

fn of_fused(fused: &Fused, shape: &GemmShape, is_symmetric: bool, machine: &Machine) -> f64 {
    let Fused { instructions, ranks, clusters, .. } = *fused;
    let block = of_block(fused, shape);
    let store = by_alignment(STORE, shape) * fused.width as f64 / ranks as f64;
    let mut ends = TILE_START + store + if ranks > 1 { CLUSTER } else { 0.0 };
    if is_symmetric {
        ends += SKIPPED_TILE + store;
    }
    let pieces = fused.needed_tiles(shape, is_symmetric) * shape.batch * clusters;
    let waves = pieces.div_ceil(resident_clusters(machine.processors, ranks)) as f64;
    // An A100 has not been timed. Its clock is 1.4 GHz, where an H200's is 1.98.
    let slowdown = if instructions == Instructions::Hopper { 1.0 } else { 1.4 };
    let computing = slowdown * (waves * (fused.slice_blocks(shape) as f64 * block + ends) - ends);
    let total = TOTAL
        + TOTAL_MEGABYTE * fused.scratch_bytes(shape) as f64 / 1e6
        + TOTAL_CLUSTER * clusters as f64;
    LAUNCH
        + slowdown * ends
        + overlapped(computing, shape, machine)
        + if clusters > 1 { total } else { 0.0 }
}

/// The least that cuBLAS takes for 97 shapes in 100. It computes whole tiles, and hardly overlaps that with its
/// reading.
pub(super) fn in_full(shape: &GemmShape, machine: &Machine) -> f64 {
    const LAUNCHES: f64 = 2.1;
    /// For each entry of k, until it is long enough to be divided. That of a batch never is.
    const DEPTH: f64 = 0.007;
    const DEPTH_IN_BATCH: f64 = 0.0012;
    const MOVING_SHARE: f64 = 0.63;
    let GemmShape { m, n, k, batch, .. } = *shape;
    let in_tiles = |lines: usize| if lines <= 8 { 16 } else { lines.next_multiple_of(32) };
    let padded = [in_tiles(m), in_tiles(n), k.next_multiple_of(8), batch];
    let multiplications = padded.iter().map(|&count| count as f64).product::<f64>();
    let rate = machine.processors as f64
        * if machine.instructions == Instructions::Hopper { 0.2e6 } else { 0.088e6 };
    LAUNCHES
        + DEPTH * k.min(512) as f64
        + if batch > 1 { DEPTH_IN_BATCH * k as f64 } else { 0.0 }
        + multiplications / rate
        + MOVING_SHARE * moving(shape, machine)
}

/// Reading A and B and writing C, at the memory's peak.
fn moving(shape: &GemmShape, machine: &Machine) -> f64 {
    let GemmShape { m, n, k, batch, a, b, c, .. } = *shape;
    let entries = |(operand, entries): (Operand, usize)| {
        entries as f64 * if operand.batch_stride == 0 { 1.0 } else { batch as f64 }
    };
    4.0 * [(a, m * k), (b, k * n), (c, m * n)].into_iter().map(entries).sum::<f64>()
        / machine.bandwidth
}
