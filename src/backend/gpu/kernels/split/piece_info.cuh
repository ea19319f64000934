// What the storers of the packed product need to know of a piece. Finding it out takes microseconds, so other
// warps do that ahead of them.

#pragma once

#include "common.cuh"
#include "halves.cuh"
#include "schedule.cuh"
#include "survey.cuh"
#include "trust.cuh"

// What the lines of a tile in one operand are like.
struct Lines {
    unsigned traits;  // Of the group that this lane's lines are in.
    bool is_large, is_extreme, may_doubt;

    // Each lane takes four lines, and writes their shifts.
    __device__ static Lines read(const Packed& operand, unsigned tile, unsigned* shifts) {
        unsigned lane = threadIdx.x % 32, four_shifts = 0;
        Lines lines = {};
#pragma unroll 1
        for (int i = 0; i < 4; i++) {
            LineInfo info = info_of(operand, tile * TILE + lane * 4 + i);
            four_shifts |= shift_of(info) - LEAST_SHIFT << 8 * i;
            lines.traits |= info.traits();
            lines.is_large |= info.largest >= LARGE;
            lines.is_extreme |= abs(shift_of(info)) > MODERATE_SHIFT;
            lines.may_doubt |= trusted_from(info) > 0;
        }
        shifts[lane] = four_shifts;
#pragma unroll
        for (int lanes = 1; lanes < 8; lanes *= 2) lines.traits |= __shfl_xor_sync(~0u, lines.traits, lanes);
        return lines;
    }
};

struct PieceInfo {
    unsigned row_shifts[TILE / 4], column_shifts[TILE / 4];  // A byte each.
    Doubt doubt;  // What to list, if it comes to that.
    unsigned char sliced, slice;
    bool is_multiplied;
    bool is_doubted, may_doubt;  // Whatever its sums are, and if some are small.
    bool is_moderate;

    // For a whole warp.
    __device__ void read(const Packed& a, const Packed& b, Piece piece, unsigned blocks) {
        unsigned lane = threadIdx.x % 32;
        if (lane == 0) sliced = piece.sliced, slice = piece.slice;
        Lines rows = Lines::read(a, piece.tile.x, row_shifts), columns = Lines::read(b, piece.tile.y, column_shifts);
        // Each lane takes one group of rows with one of columns.
        bool would_round = parts_would_round(rows.traits, __shfl_sync(~0u, columns.traits, lane % 4 * 8));
        bool needs_f64 = __any_sync(~0u, would_round || rows.is_large || columns.is_large);
        would_round = __any_sync(~0u, would_round);
        bool has_inexact = __any_sync(~0u, rows.may_doubt || columns.may_doubt);
        bool is_extreme = __any_sync(~0u, rows.is_extreme || columns.is_extreme);
        bool is_left = is_hopeless(a, b, piece.tile, blocks);
        if (lane > 0) return;
        doubt = {piece.tile.x, piece.tile.y, needs_f64};
        is_multiplied = piece.blocks > 0 && !is_left;
        is_doubted = piece.blocks > 0 && (is_left ? piece.slice == 0 : would_round);
        may_doubt = has_inexact;
        is_moderate = !is_extreme;
    }

    __device__ ScaledTile scale(const Sums& sums) const {
        return {sums, (const unsigned char*)row_shifts, (const unsigned char*)column_shifts, is_moderate};
    }
};
