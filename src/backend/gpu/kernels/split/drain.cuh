// How a warpgroup, the storers, takes a tile from shared memory to C while the next one is multiplied.

#pragma once

#include "common.cuh"
#include "result.cuh"

constexpr int STORERS = 128;

// Where a tile goes, and how much of it lies within C.
struct Destination {
    unsigned batch, row, column;
    int rows, columns;
};

// A warp has its scheduler nearly to itself, so a tile takes as long as its instructions are many. `PLAIN` is
// for a result that only alpha changes, and needs a third of them.
enum Manner { PLAIN, IN_PLACE, MIRRORED };

// A thread takes `RUN` columns of a few rows at a time, so that a warp stores whole runs of a row. Runs of four
// must be aligned and whole, and off the diagonal of a symmetric product.
//
// `tile.at(row, column)` is a sum, and `tile.scale_of_row` and `scale_of_column` make it a product.
template <int RUN, Manner MANNER, typename Tile>
__device__ void drain_in_runs(const Tile& tile, const Result& c, Scalars scalars, Destination to) {
    constexpr bool IS_MIRRORED = MANNER == MIRRORED;
    constexpr int ROWS = (RUN == 4 || IS_MIRRORED ? 4 : 8) * (MANNER == PLAIN ? 2 : 1);
    unsigned thread = threadIdx.x % STORERS;
    int column = thread * RUN & tile.columns() - 1;
    if (column >= to.columns) return;
    // The entries are in the order in which they lie in C.
    auto within = [](int i) { return IS_MIRRORED ? make_int2(i % ROWS, i / ROWS) : make_int2(i / RUN, i % RUN); };
    auto offset = [&](int i) { return IS_MIRRORED ? make_int2(within(i).y, within(i).x) : within(i); };
    decltype(tile.scale_of_column(0)) of_columns[RUN];
#pragma unroll
    for (int j = 0; j < RUN; j++) of_columns[j] = tile.scale_of_column(column + j);
    unsigned first_row = c.first_row + to.row, own_column = c.first_column + to.column + column;
    int least_row = RUN == 1 && c.is_symmetric ? (int)(own_column - first_row) + IS_MIRRORED : 0;
#pragma unroll 1
    for (int row = tile.row_of(thread * RUN) * ROWS; row < to.rows; row += tile.row_of(STORERS * RUN) * ROWS) {
        float products[ROWS * RUN];
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            Run<RUN> run = (const Run<RUN>&)tile.at(row + i, column);
            auto of_row = tile.scale_of_row(row + i);
#pragma unroll
            for (int j = 0; j < RUN; j++)
                products[IS_MIRRORED ? j * ROWS + i : i * RUN + j] = tile.scaled(run.values[j], of_row, of_columns[j]);
        }
        uint2 at = IS_MIRRORED ? make_uint2(own_column, first_row + row) : make_uint2(first_row + row, own_column);
        float* first = c.at(to.batch, at.x, at.y);
        if constexpr (MANNER == PLAIN) {
#pragma unroll
            for (float& x : products) x *= scalars.alpha;
#pragma unroll
            for (int i = 0; i < ROWS; i++, first += c.row_step)
                Run<RUN>::store(first, &products[i * RUN], row + i < to.rows);
        } else {
            c.write_runs<RUN>(products, scalars, first, at.x, at.y, offset, [&](int i) {
                return row + within(i).x < to.rows && (RUN == 4 || row + within(i).x >= least_row);
            });
        }
    }
}

template <typename Tile> __device__ void drain(const Tile& tile, const Result& c, Destination to) {
    Scalars scalars = c.scalars();
    bool has_fours = ((u64)c.values / 4 | c.row_step | c.batch_step * to.batch | to.columns) % 4 == 0;
    if (scalars.alpha != 0.0f && scalars.beta == 0.0f && !(c.bias_kind | c.activation | c.is_symmetric)) {
        has_fours ? drain_in_runs<4, PLAIN>(tile, c, scalars, to) : drain_in_runs<1, PLAIN>(tile, c, scalars, to);
        return;
    }
    if (c.is_symmetric) {
        has_fours &= to.rows % 4 == 0 && c.first_row + to.row >= c.first_column + to.column + to.columns;
        has_fours ? drain_in_runs<4, MIRRORED>(tile, c, scalars, to) : drain_in_runs<1, MIRRORED>(tile, c, scalars, to);
    }
    has_fours ? drain_in_runs<4, IN_PLACE>(tile, c, scalars, to) : drain_in_runs<1, IN_PLACE>(tile, c, scalars, to);
}

// With a beta the storers have few loads in flight, so they ask for the tile of C while it is multiplied.
__device__ void prefetch_addend(const Result& c, Destination to) {
    int row = threadIdx.x % STORERS;
    if ((c.beta == 0.0f && !c.beta_at) || row >= to.rows) return;
    const float* first = c.at(to.batch, c.first_row + to.row + row, c.first_column + to.column);
    for (int column = 0; column < to.columns; column += LINE_BYTES / 4)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(first + column));
}
