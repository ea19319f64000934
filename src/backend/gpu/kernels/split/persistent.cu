// The fused product for many tiles with a short k, where reading and storing take as long as multiplying.
//
// Each thread block stays on its multiprocessor and takes tiles in turn. Its copiers and splitters run ahead into
// the next tiles, and one more warpgroup stores each tile during the next. Tiles that need f64 come last.
//
// Where a tile's blocks divide the ring of parts, a thread block takes runs of tiles with the same narrow lines,
// and copies and splits those only until the ring is full. That spares shared memory a part of its traffic.

#define PERSISTENT 1
#include "attempt.cuh"

struct StagedTile {
    const float* sums;
    bool wide_is_b;

    __device__ int columns() const { return wide_is_b ? TILE : WIDTH; }
    __device__ int row_of(unsigned entry) const { return wide_is_b ? entry / TILE : entry / WIDTH; }
    __device__ const float& at(int row, int column) const {
        return sums[row * (wide_is_b ? WIDE_ROW : NARROW_ROW) + column];
    }

    // All lines have the same scale.
    static constexpr bool is_moderate = true;
    __device__ static float factor_of_row(int) { return ThreeTf32::UNSCALE; }
    __device__ static float factor_of_column(int) { return 1.0f; }
    struct Scale {};
    __device__ static Scale scale_of_row(int) { return {}; }
    __device__ static Scale scale_of_column(int) { return {}; }
    __device__ static float scaled(float sum, Scale, Scale) { return sum * ThreeTf32::UNSCALE; }
};

// The first tile of the run that this thread block takes after so many others.
__device__ Piece first_of_run(const Work& work, unsigned runs) {
    unsigned index = runs * gridDim.x + blockIdx.x, batch = index / work.tiles.count();
    uint2 run = work.tiles.at(index - batch * work.tiles.count());
    return {batch, run.x * work.run * TILE, run.y * WIDTH, 0, 0, 0, (int)((work.k + BLOCK - 1) / BLOCK)};
}

__device__ void hand_over(Handover& handover, const Work& work, const ThreeTf32& method, unsigned turn) {
    bool has_failed = __any_sync(~0u, method.has_failed());
    handover.drained.wait(turn % 2 ^ 1);
    if (threadIdx.x % 32 == 0) handover.has_failed[threadIdx.x / 32] = has_failed;
    write_sums(handover.sums, work, method, WIDE_ROW, NARROW_ROW);
    handover.staged.arrive();
}

// `place` is the tile's among those of the thread block, if all runs were whole.
__device__ void store(Handover& handover, const Work& work, const Result& c, Piece piece, unsigned turn,
                      unsigned place) {
    Destination to = {piece.batch, work.wide_is_b ? piece.first_narrow : piece.first_wide,
                      work.wide_is_b ? piece.first_wide : piece.first_narrow};
    to.rows = min(work.rows() - to.row, work.wide_is_b ? WIDTH : TILE);
    to.columns = min(work.columns() - to.column, work.wide_is_b ? TILE : WIDTH);
    prefetch_addend(c, to);
    handover.staged.wait(turn % 2);
    bool has_failed = __any_sync(~0u, handover.has_failed[threadIdx.x % (MULTIPLIERS / 32)]);
    if (has_failed || has_rounded(handover.surveys[turn % Handover::LEAD], 1)) {
        if (threadIdx.x % STORERS == 0) handover.failed[handover.failures++] = place;
    } else {
        drain(StagedTile{handover.sums, work.wide_is_b != 0}, c, to);
    }
    handover.drained.arrive();
}

template <Role ROLE> __device__ void take_tiles(Shared& shared, const Work& work, const Maps& maps, const Result& c) {
#if WIDTH >= 64
    if (ROLE == MULTIPLIER) asm volatile("setmaxnreg.inc.sync.aligned.u32 152;");
    if (ROLE == SPLITTER || ROLE == COPIER) asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
    if (ROLE == STORER) asm volatile("setmaxnreg.dec.sync.aligned.u32 80;");
#endif
    Handover& handover = shared.handover;
    Position at;
    unsigned runs = (work.tiles.count() * work.batch - blockIdx.x + gridDim.x - 1) / gridDim.x, turn = 0;
#pragma unroll 1
    for (unsigned run = 0; run < runs; run++) {
        Piece piece = first_of_run(work, run);
        unsigned tiles = min(work.run, ((unsigned)work.wide.lines - piece.first_wide + TILE - 1) / TILE);
#pragma unroll 1
        for (unsigned tile = 0; tile < tiles; tile++, turn++, piece.first_wide += TILE) {
            bool has_parts = tile * piece.blocks >= AHEAD;
            if constexpr (ROLE == COPIER) {
                copy<ThreeTf32>(shared, at.raw, work, maps, piece, has_parts);
            } else if constexpr (ROLE == SPLITTER) {
                const Surveys* before = has_parts ? handover.surveys[(turn - 1) % Handover::LEAD] : nullptr;
                split<ThreeTf32>(shared, at, work, piece, handover.surveys[turn % Handover::LEAD], before);
            } else if constexpr (ROLE == MULTIPLIER) {
                ThreeTf32 method;
                multiply(shared, at, work, piece, method);
                hand_over(handover, work, method, turn);
            } else {
                store(handover, work, c, piece, turn, run * work.run + tile);
            }
        }
    }
    let_next_kernel_start();
    meet_at_barrier<THREADS>(2);
#pragma unroll 1
    for (unsigned failure = 0; failure < uniform(handover.failures); failure++) {
        unsigned place = uniform(handover.failed[failure]);
        Piece piece = first_of_run(work, place / work.run);
        piece.first_wide += place % work.run * TILE;
        attempt<Float64, ROLE>(shared, at, work, maps, piece, c);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    persistent(const __grid_constant__ Work work, const __grid_constant__ Result c, const __grid_constant__ Maps maps) {
    Shared& shared = begin(work, maps);
    unsigned first = uniform(threadIdx.x);
    if (first < MULTIPLIERS) {
        take_tiles<MULTIPLIER>(shared, work, maps, c);
    } else if (first < MULTIPLIERS + SPLITTERS) {
        take_tiles<SPLITTER>(shared, work, maps, c);
    } else if (first < MULTIPLIERS + SPLITTERS + COPIERS) {
        take_tiles<COPIER>(shared, work, maps, c);
    } else {
        take_tiles<STORER>(shared, work, maps, c);
    }
}
