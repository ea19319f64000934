//! Which product to run, and how to cut it up: a pure function of the shape and the device.

mod cost;

use super::fused::{self, Fused};
use super::packed::Packed;
use super::panels::{self, Panels};
use super::schedule::Tail;
use super::variant::{Instructions, MOST_RANKS, PERSISTENT_WIDTHS, Variant, resident_clusters};
use crate::backend::{GemmShape, Properties};

/// What scratch memory may take beyond the size of the operands, and all that a plan may insist on.
const SPARE_BYTES: usize = 32 << 20;
/// A smaller product is all launch, and not worth a compile.
const LEAST_MULTIPLICATIONS: usize = 1 << 21;

/// All that a plan depends on in a device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Machine {
    pub(super) instructions: Instructions,
    /// A Hopper GPU stands in for an A100, to test its kernels. It splits even where that is slower.
    pub(super) is_forced: bool,
    pub(super) processors: usize,
    /// The memory's peak, in bytes a microsecond.
    pub(super) bandwidth: f64,
}

impl Machine {
    /// An error is the reason to leave all products to cuBLAS.
    ///
    /// Other GPUs' tensor cores are too slow in TF32 and `f64` to gain, or have not been tried.
    pub(super) fn new(device: &Properties, is_portable: bool) -> Result<Self, String> {
        // No attribute tells an H20 from an H100, whose tensor cores are several times faster.
        if device.name.split([' ', '-']).any(|word| word == "H20") {
            return Err(format!("the tensor cores of an {} are too slow to gain", device.name));
        }
        let instructions = match device.compute_capability {
            (9, 0) if is_portable => Instructions::Ampere,
            (9, 0) => Instructions::Hopper,
            (8, 0) => Instructions::Ampere,
            (major, minor) => {
                return Err(format!(
                    "they need compute capability 9.0 or 8.0, and this device has {major}.{minor}"
                ));
            }
        };
        let is_forced = is_portable && device.compute_capability == (9, 0);
        let bandwidth = device.peak_bandwidth.map_or(2e6, |bytes| bytes as f64 / 1e6);
        Ok(Self {
            instructions,
            is_forced,
            processors: device.processors.max(1) as usize,
            bandwidth,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    Fused(Fused),
    Packed(Packed),
}

impl Plan {
    /// The plan with the least estimated time, or the reason to leave the product to cuBLAS.
    pub(super) fn choose(
        shape: &GemmShape,
        is_symmetric: bool,
        machine: &Machine,
    ) -> Result<Self, &'static str> {
        let GemmShape { m, n, k, batch, .. } = *shape;
        if (m * n).saturating_mul(k).saturating_mul(batch) < LEAST_MULTIPLICATIONS {
            return Err("it is so small that splitting would be slower, or no faster");
        } else if m.min(n) == 1 {
            return Err("cuBLAS multiplies by a vector as fast as the memory allows");
        }
        let timed = candidates(shape, is_symmetric, machine)
            .map(|plan| (cost::of(&plan, shape, is_symmetric, machine), plan));
        match timed.min_by(|left, right| left.0.total_cmp(&right.0)) {
            Some((time, plan)) if machine.is_forced || time < cost::in_full(shape, machine) => {
                Ok(plan)
            }
            Some(_) => Err("splitting would be slower"),
            None => Err("it has too many tiles or matrices for one launch"),
        }
    }

    pub(super) fn variants(&self) -> Vec<Variant> {
        match self {
            Self::Fused(fused) => vec![fused.variant()],
            Self::Packed(_) => vec![Variant::Packed, Variant::Redo],
        }
    }

    /// The most that it can use within so many bytes, or else the least that it needs.
    pub(super) fn scratch_bytes(&self, shape: &GemmShape, within: usize) -> usize {
        match self {
            Self::Fused(fused) => fused.scratch_bytes(shape),
            Self::Packed(packed) => packed.scratch_bytes(shape, within),
        }
    }
}

/// The fused products that can be launched.
fn fused_candidates(shape: &GemmShape, is_symmetric: bool, machine: &Machine) -> Vec<Fused> {
    let instructions = machine.instructions;
    let is_hopper = instructions == Instructions::Hopper;
    let mut plans = Vec::new();
    for (&width, wide_is_b) in
        instructions.widths().iter().flat_map(|width| [(width, true), (width, false)])
    {
        let whole =
            Fused { instructions, width, wide_is_b, ranks: 1, clusters: 1, persistence: None };
        let tiles: usize = whole.tiles(shape).iter().product();
        if is_hopper
            && PERSISTENT_WIDTHS.contains(&width)
            && (machine.processors..=i32::MAX as usize).contains(&tiles.saturating_mul(shape.batch))
        {
            plans.extend(whole.persistent(shape, machine.processors));
        }
        if tiles > i32::MAX as usize / MOST_RANKS || shape.batch > u16::MAX.into() {
            continue;
        }
        let needed = whole.needed_tiles(shape, is_symmetric) * shape.batch;
        let blocks = shape.k.div_ceil(fused::BLOCK);
        for ranks in 1..=if is_hopper { blocks.min(MOST_RANKS) } else { 1 } {
            // k is divided further only to fill half a wave, one, or two.
            let resident = resident_clusters(machine.processors, ranks);
            plans.extend([0, resident / 2, resident, resident * 2].map(|room| {
                let clusters = (room / needed).clamp(1, blocks / ranks);
                Fused { ranks, clusters, ..whole }
            }));
        }
    }
    plans
}

/// Every plan that can be launched and keeps to its scratch memory.
fn candidates(
    shape: &GemmShape,
    is_symmetric: bool,
    machine: &Machine,
) -> impl Iterator<Item = Plan> {
    let Machine { instructions, processors, .. } = *machine;
    let fused = fused_candidates(shape, is_symmetric, machine);
    let mut plans: Vec<_> = fused.into_iter().map(Plan::Fused).collect();
    if instructions == Instructions::Hopper {
        for panels in Panels::candidates(shape, is_symmetric) {
            let packed = Packed { processors, panels, is_symmetric };
            plans.push(Plan::Packed(packed));
            let has_all_lines = [panels.rows, panels.columns] == [shape.m, shape.n];
            if has_all_lines && !is_symmetric {
                let tails = Tail::candidates(shape, panels.depth / panels::BLOCK, processors);
                let sliced = tails.into_iter().map(|tail| Panels { tail: Some(tail), ..panels });
                plans.extend(sliced.map(|panels| Plan::Packed(Packed { panels, ..packed })));
            }
        }
    }
    let operand_bytes = (shape.m + shape.n).saturating_mul(shape.k * size_of::<f32>());
    let most = if shape.has_scratch { operand_bytes.saturating_add(SPARE_BYTES) } else { 0 };
    let most = most.min(panels::MOST_BYTES);
    plans.into_iter().filter(move |plan| {
        plan.scratch_bytes(shape, usize::MAX) <= most && plan.scratch_bytes(shape, 0) <= SPARE_BYTES
    })
}

#[cfg(test)]
mod tests;
