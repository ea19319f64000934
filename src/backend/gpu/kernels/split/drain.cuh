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

// A thread takes `RUN` columns of a few rows at a time, so that a warp stores whole runs of a row. Runs of four
// must be aligned and whole, and off the diagonal of a symmetric product.
//
// `tile.at(row, column)` is a sum, and `tile.scale_of_row` and `scale_of_column` make it a product.
template <int RUN, bool IS_MIRRORED, typename Tile>
__device__ void drain_in_runs(const Tile& tile, const Result& c, Scalars scalars, Destination to) {
    constexpr int ROWS = RUN == 4 || IS_MIRRORED ? 4 : 8;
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
        c.write_runs<RUN>(products, scalars, c.at(to.batch, at.x, at.y), at.x, at.y, offset, [&](int i) {
            return row + within(i).x < to.rows && (RUN == 4 || row + within(i).x >= least_row);
        });
    }
}

// The same for a result that only alpha or a bias for each column changes, from a tile that `is_moderate`: each
// of its lines has one factor. A warp has its scheduler nearly to itself, so a tile takes as long as its
// instructions are many, and this needs a quarter of them.
template <int RUN, typename Tile>
__device__ void drain_plain(const Tile& tile, const Result& c, float alpha, Destination to) {
    constexpr int ROWS = RUN == 4 ? 8 : 16;
    unsigned thread = threadIdx.x % STORERS;
    int column = thread * RUN & tile.columns() - 1;
    if (column >= to.columns) return;
    unsigned own_column = c.first_column + to.column + column;
    float of_columns[RUN], biases[RUN];
#pragma unroll
    for (int j = 0; j < RUN; j++) {
        of_columns[j] = tile.factor_of_column(column + j) * alpha;
        biases[j] = c.bias_kind == NO_BIAS ? -0.0f : c.bias[own_column + j];
    }
#pragma unroll 1
    for (int row = tile.row_of(thread * RUN) * ROWS; row < to.rows; row += tile.row_of(STORERS * RUN) * ROWS) {
        Run<RUN> runs[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            runs[i] = (const Run<RUN>&)tile.at(row + i, column);
            float of_row = tile.factor_of_row(row + i);
#pragma unroll
            for (int j = 0; j < RUN; j++)
                runs[i].values[j] = fmaf(runs[i].values[j] * of_row, of_columns[j], biases[j]);
        }
        float* first = c.at(to.batch, c.first_row + to.row + row, own_column);
#pragma unroll
        for (int i = 0; i < ROWS; i++, first += c.row_step) Run<RUN>::store(first, runs[i].values, row + i < to.rows);
    }
}

template <typename Tile> __device__ void drain(const Tile& tile, const Result& c, Destination to) {
    Scalars scalars = c.scalars();
    bool has_fours = ((u64)c.values / 4 | c.row_step | c.batch_step * to.batch | to.columns) % 4 == 0;
    // Alpha must not make a factor overflow or vanish, and with a bias its product must not need a rounding.
    float size = fabsf(scalars.alpha);
    bool suits =
        c.bias_kind == NO_BIAS ? size >= 0x1p-60f && size <= 0x1p60f : c.bias_kind == PER_COLUMN && size == 1.0f;
    if (tile.is_moderate && suits && scalars.beta == 0.0f && !(c.activation | c.is_symmetric)) {
        has_fours ? drain_plain<4>(tile, c, scalars.alpha, to) : drain_plain<1>(tile, c, scalars.alpha, to);
        return;
    }
    if (c.is_symmetric) {
        has_fours &= to.rows % 4 == 0 && c.first_row + to.row >= c.first_column + to.column + to.columns;
        has_fours ? drain_in_runs<4, true>(tile, c, scalars, to) : drain_in_runs<1, true>(tile, c, scalars, to);
    }
    has_fours ? drain_in_runs<4, false>(tile, c, scalars, to) : drain_in_runs<1, false>(tile, c, scalars, to);
}

// With a beta the storers have few loads in flight, so they ask for the tile of C while it is multiplied.
__device__ void prefetch_addend(const Result& c, Destination to) {
    int row = threadIdx.x % STORERS;
    if ((c.beta == 0.0f && !c.beta_at) || row >= to.rows) return;
    const float* first = c.at(to.batch, c.first_row + to.row + row, c.first_column + to.column);
    for (int column = 0; column < to.columns; column += LINE_BYTES / 4)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(first + column));
}
