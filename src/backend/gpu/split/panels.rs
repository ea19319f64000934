//! How the packed product keeps its scratch memory within a bound: it packs a panel of each operand at a time.
//!
//! Only the depth of a panel has a say in the order of the sums. So where memory is short, a panel
//! gets fewer lines, and the result keeps its bits.

use std::ops::Range;

use super::part::Part;
use super::schedule::{MOST_SLICED, SLICE_BYTES, Tail};
use super::variant::TILE;
use crate::backend::GemmShape;

// As in the CUDA files.
pub(super) const BLOCK: usize = 64;
pub(super) const LINE_INFO_BYTES: usize = 8;
pub(super) const DOUBT_BYTES: usize = 8;
/// What comes before the list of doubts.
pub(super) const COUNTS_BYTES: usize = 16 + MOST_SLICED * size_of::<u32>();

/// This leaves the allocator room to round up, below 512 MiB.
pub(super) const MOST_BYTES: usize = 480 << 20;
/// One tile's lines of this depth take less than cuBLAS's workspace of 32 MiB.
const MOST_DEPTH: usize = 500 * BLOCK;
/// What is set aside for the list of doubts, which is enough for a million tiles.
const LIST_BYTES: usize = 8 << 20;

/// The most rows of A, columns of B and entries of k that are packed at once. Each that is less than the
/// product's own is made of whole tiles, or whole blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Panels {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) depth: usize,
    /// The sums of its slices take scratch memory too.
    pub(super) tail: Option<Tail>,
}

impl Panels {
    /// The whole operands if they fit, or else some ways to share the bound between depth, A and B.
    pub(super) fn candidates(shape: &GemmShape, is_symmetric: bool) -> Vec<Self> {
        const SHARES: usize = 32;
        let GemmShape { m, n, k, .. } = *shape;
        let fits = |panels: &Self| panels.bytes(shape, is_symmetric) <= MOST_BYTES;
        let mut count = k.div_ceil(MOST_DEPTH).max(1);
        let mut found = Vec::new();
        loop {
            let depth = k.div_ceil(count).next_multiple_of(BLOCK);
            let all_lines = Self { rows: m, columns: n, depth, tail: None };
            if fits(&all_lines) {
                found.push(all_lines);
                return found;
            }
            // The two operands of a symmetric product are one panel only while that has all lines.
            if !is_symmetric {
                let tiles = (MOST_BYTES - LIST_BYTES) / line_bytes(depth) / TILE;
                let [down, across] = [m, n].map(|lines| lines.div_ceil(TILE));
                let shared = (0..=SHARES).map(|share| {
                    let for_a = (tiles * share / SHARES).clamp(1, down.min(tiles - 1));
                    let for_b = across.min(tiles - for_a);
                    let for_a = down.min(tiles - for_b);
                    Self { rows: m.min(for_a * TILE), columns: n.min(for_b * TILE), ..all_lines }
                });
                found.extend(shared.filter(fits));
            }
            if depth <= BLOCK {
                return found;
            }
            count += count.div_ceil(4);
        }
    }

    /// Of the same depth, with as many lines as fit in `bytes`, or else with the fewest.
    pub(super) fn within(mut self, bytes: usize, shape: &GemmShape, is_symmetric: bool) -> Self {
        while self.bytes(shape, is_symmetric) > bytes && self.rows.max(self.columns) > TILE {
            let larger = if self.rows > self.columns { &mut self.rows } else { &mut self.columns };
            *larger = larger.div_ceil(2 * TILE) * TILE;
        }
        self
    }

    pub(super) fn bytes(&self, shape: &GemmShape, is_symmetric: bool) -> usize {
        self.offsets(shape, is_symmetric)[6]
    }

    /// Where in scratch memory the halves of A and of B start, their lines' information, the slices,
    /// the doubts, and the end.
    pub(super) fn offsets(&self, shape: &GemmShape, is_symmetric: bool) -> [usize; 7] {
        let rows = self.rows.min(shape.m);
        let columns = self.columns.min(shape.n);
        let has_b = !is_symmetric || rows < shape.m;
        let lines = [rows, if has_b { columns } else { 0 }].map(|lines| lines.next_multiple_of(8));
        let [a, b] = lines.map(|lines| lines * self.depth * size_of::<f32>());
        let [a_info, b_info] = lines.map(|lines| lines * LINE_INFO_BYTES);
        let widest = if is_symmetric { rows.max(columns) } else { columns };
        let tiles = rows.div_ceil(TILE) * widest.div_ceil(TILE);
        let slices = self.tail.map_or(0, |tail| tail.tiles(shape).min(tiles) * tail.slices);
        let mut end = 0;
        [0, a, b, a_info, b_info, slices * SLICE_BYTES, COUNTS_BYTES + tiles * DOUBT_BYTES].map(
            |bytes| {
                end += bytes;
                end
            },
        )
    }

    /// By depth, then by rows, then by columns. In a symmetric product, some rows end with the square
    /// that they have on the diagonal.
    pub(super) fn parts<'a>(
        self,
        whole: &Part<'a>,
        is_symmetric: bool,
    ) -> impl Iterator<Item = Part<'a>> {
        pieces(whole.depth.clone(), self.depth).flat_map(move |depth| {
            pieces(whole.rows.clone(), self.rows).flat_map(move |rows| {
                let before = if is_symmetric { 0..rows.start } else { whole.columns.clone() };
                let square = is_symmetric.then(|| rows.clone());
                let strip = Part { rows, depth: depth.clone(), ..whole.clone() };
                let all = pieces(before, self.columns).chain(square);
                all.map(move |columns| Part { columns, ..strip.clone() })
            })
        })
    }
}

fn line_bytes(depth: usize) -> usize {
    depth * size_of::<f32>() + LINE_INFO_BYTES
}

fn pieces(whole: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let end = whole.end;
    whole.step_by(most).map(move |start| start..end.min(start + most))
}
