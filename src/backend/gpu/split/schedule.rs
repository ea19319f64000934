//! Which tiles the packed product computes, and which of them it slices along k.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::part::Part;
use super::variant::TILE;
use crate::backend::GemmShape;

// As in the CUDA files.
pub(super) const MOST_SLICED: usize = 256;
/// The sums of a slice, with a bit for each.
pub(super) const SLICE_BYTES: usize = TILE * TILE * (8 * size_of::<f32>() + 1) / 8;
/// One thread block adds them all up.
const MOST_SLICES: usize = 8;

/// The tiles that would make a last wave, mostly empty, and are sliced instead. They are whole rows or
/// columns of tiles. So each tile has the same slices, and the same bits, in any panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tail {
    /// Its first row of tiles and its first column, of which one is 0.
    pub(super) corner: [usize; 2],
    pub(super) slices: usize,
}

impl Tail {
    /// Those that leave the most tiles that fit one wave fewer than the whole.
    pub(super) fn candidates(shape: &GemmShape, blocks: usize, processors: usize) -> Vec<Self> {
        let [down, across] = [shape.m, shape.n].map(|size| size.div_ceil(TILE));
        let room = (down * across - 1) / processors * processors;
        let corners = [[room / across, 0], [0, room / down]].into_iter();
        corners
            .flat_map(|corner| {
                (2..=blocks.min(MOST_SLICES)).map(move |slices| Self { corner, slices })
            })
            .filter(|tail| tail.tiles(shape) <= MOST_SLICED)
            .collect()
    }

    pub(super) fn tiles(&self, shape: &GemmShape) -> usize {
        (shape.m.div_ceil(TILE) - self.corner[0]) * (shape.n.div_ceil(TILE) - self.corner[1])
    }
}

/// Those that are computed of a part, which in a symmetric product may be a square on the diagonal.
pub(super) fn tiles([rows, columns]: [usize; 2], is_on_diagonal: bool) -> usize {
    let [down, across] = [rows, columns].map(|lines| lines.div_ceil(TILE));
    if is_on_diagonal { down * (down + 1) / 2 } else { down * across }
}

/// `Schedule` of `schedule.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Schedule {
    whole: [u32; 2],
    sliced: [u32; 2],
    corner: [u32; 2],
    slices: u32,
    first_whole: u32,
    pub(super) count: u32,
    is_symmetric: u32,
}

impl Schedule {
    pub(super) fn new(
        part: &Part<'_>,
        tail: Option<Tail>,
        blocks: usize,
        is_on_diagonal: bool,
        processors: usize,
    ) -> Self {
        let of_tiles = |lines: &Range<usize>| lines.start / TILE..lines.end.div_ceil(TILE);
        let all = [&part.rows, &part.columns].map(of_tiles);
        let mut whole = all.each_ref().map(Range::len);
        let mut sliced = [0; 2];
        let mut corner = [0; 2];
        if let Some(tail) = tail {
            let cut = usize::from(tail.corner[1] > 0);
            sliced = whole;
            whole[cut] = tail.corner[cut].clamp(all[cut].start, all[cut].end) - all[cut].start;
            sliced[cut] -= whole[cut];
            corner[cut] = whole[cut];
        }
        let slices = tail.map_or(1, |tail| tail.slices.min(blocks));
        let whole_tiles = tiles(whole.map(|tiles| tiles * TILE), is_on_diagonal);
        let mut first_whole = sliced[0] * sliced[1] * slices;
        if whole_tiles > 0 && first_whole + whole_tiles > processors {
            first_whole = first_whole.next_multiple_of(processors);
        }
        let [whole, sliced, corner] = [whole, sliced, corner].map(|pair| pair.map(|it| it as u32));
        Self {
            whole,
            sliced,
            corner,
            slices: slices as u32,
            first_whole: first_whole as u32,
            count: (first_whole + whole_tiles) as u32,
            is_symmetric: is_on_diagonal.into(),
        }
    }
}
