// The order in which the packed product takes its tiles.

#pragma once

#include "common.cuh"

// A tile, or a slice of its k.
struct Piece {
    uint2 tile;
    unsigned first_block, blocks;  // A piece without blocks only fills a wave up.
    unsigned sliced, slice;        // Which of the sliced tiles it is, and which of its slices.
};

// A last wave of few tiles would take as long as a full one, so those tiles are sliced along k. They come first,
// and their slices are added up while the others are multiplied.
//
// Where the operands are one, only the tiles on and below the diagonal are taken, and none is sliced.
struct Schedule {
    Tiles whole, sliced;
    unsigned sliced_row, sliced_column;  // Of the first tile that is.
    unsigned slices;
    unsigned first_whole, count;  // Of the pieces.
    unsigned is_symmetric;

    __device__ Piece piece(unsigned index, unsigned blocks) const {
        if (index >= first_whole) return {whole_tile(index - first_whole), 0, blocks};
        unsigned slice = index / sliced.count(), which = index - slice * sliced.count();
        if (slice >= slices) return {};
        uint2 tile = sliced.at(which);
        unsigned first = blocks * slice / slices, end = blocks * (slice + 1) / slices;
        return {{sliced_row + tile.x, sliced_column + tile.y}, first, end - first, which, slice};
    }

    __device__ static unsigned triangle(unsigned rows) { return rows * (rows + 1) / 2; }

    // Each band of a symmetric product ends in a triangle.
    __device__ uint2 whole_tile(unsigned index) const {
        if (!is_symmetric) return whole.at(index);
        unsigned first_row = 0;
        while (triangle(first_row + Tiles::BAND) <= index) first_row += Tiles::BAND;
        unsigned height = min(Tiles::BAND, whole.rows - first_row), within = index - triangle(first_row);
        if (within < first_row * height) return make_uint2(first_row + within % height, within / height);
        unsigned row = 0, column = within - first_row * height;
        while (column > row) column -= ++row;
        return make_uint2(first_row + row, first_row + column);
    }
};

// With no more blocks than this, the lines of all tiles in progress stay in the cache anyway.
constexpr unsigned CACHED_BLOCKS = 64;

// Thread blocks that drift apart along k each read the same lines from memory, and the power for that is
// taken from the clock. So they start their tiles together. The wait is at most about a tenth of a tile,
// since other work may keep some of them from running.
__device__ void keep_pace(u64& tiles_started, unsigned index, const Schedule& tiles, unsigned blocks) {
    if (index < gridDim.x || blocks <= CACHED_BLOCKS) return;
    unsigned all = min(index / gridDim.x * gridDim.x, tiles.count - gridDim.x);
    atomicAdd(&tiles_started, 1);
    for (unsigned looks = 0; looks < blocks / 4 && *(volatile u64*)&tiles_started < all; looks++) {}
}
