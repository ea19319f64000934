//! The variants of the kernels, and the shared memory that each takes.

// As in the CUDA files.
pub(super) const TILE: usize = 128;
pub(super) const WIDE_PITCH: usize = TILE + 8;
pub(super) const LINE_BYTES: usize = 128;
/// The blocks of the narrow operand that the persistent product holds split.
pub(super) const PERSISTENT_PARTS: usize = 4;
/// A wider tile leaves no room in shared memory for the one that is being stored.
pub(super) const PERSISTENT_WIDTHS: [usize; 3] = [16, 32, 64];
/// The most that every Hopper GPU allows in a cluster.
pub(super) const MOST_RANKS: usize = 8;

/// How many clusters run at once, with one thread block on a multiprocessor. Each lies within a group of about
/// 16 multiprocessors, and cards of one model differ in their groups. This is a low guess, so that all of them
/// give the same bits.
pub(super) fn resident_clusters(processors: usize, ranks: usize) -> usize {
    let grouped = processors * 10 / 11;
    let count = if ranks <= 2 {
        processors / ranks
    } else {
        grouped / 16 * (16 / ranks) + grouped % 16 / ranks
    };
    count.max(1)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Instructions {
    /// `wgmma`, the copy engine and clusters.
    Hopper,
    /// Only `mma.sync` and `cp.async`, as on an A100.
    Ampere,
}

impl Instructions {
    /// The widths of the fused product's tiles. The widest needs registers to be moved between warps.
    pub(super) fn widths(self) -> &'static [usize] {
        match self {
            Self::Hopper => &[16, 32, 64, 128],
            Self::Ampere => &[16, 32, 64],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Variant {
    Fused {
        instructions: Instructions,
        width: usize,
    },
    /// The fused product, by thread blocks that each take many tiles.
    Persistent {
        width: usize,
    },
    Packed,
    /// The fused product, over a list of tiles.
    Redo,
}

impl Variant {
    pub(super) fn instructions_and_width(self) -> (Instructions, usize) {
        match self {
            Self::Fused { instructions, width } => (instructions, width),
            Self::Persistent { width } => (Instructions::Hopper, width),
            Self::Packed | Self::Redo => (Instructions::Hopper, TILE),
        }
    }

    pub(super) fn stages(self) -> usize {
        match self.instructions_and_width() {
            _ if matches!(self, Self::Packed | Self::Persistent { width: 64 }) => 5,
            (_, 128) => 4,
            (Instructions::Ampere, _) => 5,
            (_, 64) => 7,
            // With more in flight, the memory serves them more slowly.
            _ => 6,
        }
    }

    /// The kernel's `Shared`, which asserts that it fits.
    pub(super) fn shared_bytes(self) -> usize {
        let (instructions, width) = self.instructions_and_width();
        let parts = match self {
            Self::Persistent { .. } => PERSISTENT_PARTS,
            _ if instructions == Instructions::Hopper && width < 128 => 3,
            _ => 2,
        };
        let rings = (2 * parts * width + self.stages() * (WIDE_PITCH + width)) * LINE_BYTES + 256;
        let tile = |pitch: usize| TILE * pitch * size_of::<f32>();
        match self {
            Self::Packed => self.stages() * 2 * TILE * LINE_BYTES + tile(TILE) + 3072,
            Self::Persistent { .. } => rings + tile(width + 8) + 1792,
            Self::Fused { .. } | Self::Redo => rings,
        }
    }
}
