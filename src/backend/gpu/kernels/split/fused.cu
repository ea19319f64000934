// The fused product: one launch, from f32 operands to C.
//
// A thread block takes 128 lines of the "wide" operand by `WIDTH` lines of the "narrow" one, over one
// slice of k. The thread blocks of a cluster add their slices up through shared memory, always in the
// same order. If several clusters share a tile, the kernel `total` adds up what they leave.

#include "attempt.cuh"

template <Role ROLE>
__device__ void take_pieces(Shared& shared, const Work& work, const Maps& maps, const Result& c) {
#if HOPPER && WIDTH >= 64
    if (ROLE == MULTIPLIER) asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    if (ROLE != MULTIPLIER) asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
#endif
    Position at;
    auto take = [&](Piece piece, bool needs_f64) {
        if (needs_f64 || !attempt<ThreeTf32, ROLE>(shared, at, work, maps, piece, c)) {
            attempt<Float64, ROLE>(shared, at, work, maps, piece, c);
        }
    };
    unsigned rank = blockIdx.x % work.ranks,
             first_k = min((u64)work.k, (u64)(blockIdx.y * work.ranks + rank) * work.slice_depth);
    int blocks = (min(work.slice_depth, work.k - first_k) + BLOCK - 1) / BLOCK;
#if REDO
    let_next_kernel_start();
    for (u64 index = blockIdx.x / work.ranks; index < work.doubts->count; index += gridDim.x / work.ranks) {
        Doubt doubt = work.doubts->list[index];
        take({0, (unsigned)doubt.column * TILE, doubt.row * TILE, 0, rank, first_k, blocks}, doubt.needs_f64);
    }
#else
    // The grid is ranks × tiles, by clusters, by batch.
    uint2 tile = work.tiles.at(blockIdx.x / work.ranks);
    bool is_above_diagonal =
        work.wide_is_b ? (tile.y + 1) * WIDTH <= tile.x * TILE : (tile.x + 1) * TILE <= tile.y * WIDTH;
    if (c.is_symmetric && is_above_diagonal) return;
    take({blockIdx.z, tile.x * TILE, tile.y * WIDTH, blockIdx.y, rank, first_k, blocks}, false);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fused(const __grid_constant__ Work work, const __grid_constant__ Result c, const __grid_constant__ Maps maps) {
    Shared& shared = begin(work, maps);
    unsigned first = uniform(threadIdx.x);
    if (first < MULTIPLIERS) {
        take_pieces<MULTIPLIER>(shared, work, maps, c);
    } else if (first < MULTIPLIERS + SPLITTERS) {
        take_pieces<SPLITTER>(shared, work, maps, c);
    } else {
        take_pieces<COPIER>(shared, work, maps, c);
    }
}

extern "C" __global__ void total(const __grid_constant__ Work work, Result c) {
    wait_for_earlier_kernels();
    let_next_kernel_start();
    unsigned pitch = work.fours() * 4, entries = work.batch * work.rows() * pitch,
             at = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned row = at / pitch, column = at % pitch;
    if (at >= entries || column >= work.columns() || (c.is_symmetric && column > row % work.rows())) return;
    double sum = 0;
    // In batches, so that the loads are in flight together.
    for (unsigned first = 0; first < work.clusters; first += 8) {
        double subtotals[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            subtotals[i] = first + i < work.clusters ? work.subtotals[(first + i) * entries + at] : 0;
#pragma unroll
        for (double subtotal : subtotals) sum += subtotal;
    }
    float product[1] = {(float)sum};
    c.store<1, 1>(product, 1, row / work.rows(), row % work.rows(), column, [](int) { return make_int2(0, 0); });
}
