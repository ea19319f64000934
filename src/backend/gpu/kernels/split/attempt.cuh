// One attempt of the fused product at a piece, by all its warpgroups and all thread blocks of its cluster.

#pragma once

#include "drain.cuh"
#include "result.cuh"
#include "sweep.cuh"

constexpr int THREADS = MULTIPLIERS + SPLITTERS + COPIERS + (PERSISTENT ? STORERS : 0);

// Sets up the barriers. Unless there is a list of tiles to read, only the copiers wait for earlier kernels. The
// others get ready meanwhile, and touch global memory only after they have waited for the copiers.
__device__ Shared& begin(const Work& work, const Maps& maps) {
    // The compiler would work the address out anew for each barrier, from a special register that is slow to read.
    Shared& shared = *(Shared*)__cvta_shared_to_generic(uniform(shared_address(&shared_memory<Shared>())));
    if (threadIdx.x < STAGES) {
        shared.copied[threadIdx.x].init(HOPPER + (work.threads_copy() ? COPIERS : 0));
        shared.multiplied[threadIdx.x].init(MULTIPLIERS);
    }
    if (threadIdx.x < AHEAD) shared.split[threadIdx.x].init(SPLITTERS);
    if (threadIdx.x == 0) shared.met.init(THREADS);
#if HOPPER
    if (threadIdx.x == 32 && work.wide.transport == BY_TENSOR_MAP) maps.wide.prefetch();
    if (threadIdx.x == 64 && work.narrow.transport == BY_TENSOR_MAP) maps.narrow.prefetch();
#endif
#if PERSISTENT
    if (threadIdx.x == 96) {
        shared.handover.staged.init(MULTIPLIERS), shared.handover.drained.init(STORERS);
        shared.handover.failures = 0;
    }
#endif
    fence_async();
    __syncthreads();
    if (REDO) wait_for_earlier_kernels();
    return shared;
}

// Calls come in pairs. The first `PUBLISHES`, and the second does not wait for stores to be seen.
template <bool PUBLISHES> __device__ void sync_cluster(Shared& shared, unsigned ranks) {
#if HOPPER
    if (ranks > 1) {
        if (PUBLISHES) asm volatile("barrier.cluster.arrive;" ::: "memory");
        if (!PUBLISHES) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
        asm volatile("barrier.cluster.wait;" ::: "memory");
        return;
    }
#endif
    shared.met.arrive();
    shared.met.wait(!PUBLISHES);
}

template <typename T> struct alignas(16) Four {
    T values[4];
};

// Adds up the cluster's sums, of which each thread block stores a share. A thread takes four columns of
// a few rows at a time.
template <typename Method>
__device__ void reduce(const Shared& shared, const Work& work, Piece piece, const Result& c) {
    typedef typename Method::Sum Sum;
    constexpr int ROWS = WIDTH < 64 || sizeof(Sum) > 4 ? 1 : 4, COUNT = ROWS * 4;
    auto offset = [](int i) { return make_int2(i / 4, i % 4); };
    unsigned fours = (work.wide_is_b ? TILE : WIDTH) / 4,
             first = (threadIdx.x / 32 * work.ranks + piece.rank) * 32 + threadIdx.x % 32;
#pragma unroll 1
    for (unsigned at = first; at < TILE * WIDTH / COUNT; at += work.ranks * MULTIPLIERS) {
        unsigned down = (work.wide_is_b ? at / (TILE / 4) : at / (WIDTH / 4)) * ROWS, across = at & (fours - 1);
        unsigned row = (work.wide_is_b ? piece.first_narrow : piece.first_wide) + down;
        unsigned column = (work.wide_is_b ? piece.first_wide : piece.first_narrow) + across * 4;
        if (row >= work.rows() || column >= work.columns()) continue;
        const Four<Sum>& own = shared.sums<Four<Sum>>()[down * (fours + 1) + across];
        Sum sums[COUNT] = {};
#pragma unroll 4
        for (unsigned rank = 0; rank < work.ranks; rank++) {
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                Four<Sum> slice = (&of_rank(own, rank))[i * (fours + 1)];
#pragma unroll
                for (int j = 0; j < 4; j++) sums[i * 4 + j] += slice.values[j];
            }
        }
        unsigned inside =
            ((1 << min(4u, work.columns() - column)) - 1) * (0x1111 >> 4 * (4 - min(ROWS, work.rows() - row)));
        if (work.clusters > 1) {
            auto* to = (Four<double>*)work.subtotals +
                       ((piece.cluster * work.batch + piece.batch) * work.rows() + row) * work.fours() + column / 4;
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                auto subtotal = [&](int j) { return (double)sums[i * 4 + j] * Method::UNSCALE; };
                if (row + i < work.rows()) to[i * work.fours()] = {subtotal(0), subtotal(1), subtotal(2), subtotal(3)};
            }
        } else {
            float products[COUNT];
#pragma unroll
            for (int i = 0; i < COUNT; i++) products[i] = sums[i] * Method::UNSCALE;
            c.store<4, ROWS>(products, inside, piece.batch, row, column, offset);
        }
    }
}

// Writes the multipliers' sums in the order of C, with so many entries to a row of each kind of tile.
template <typename Method>
__device__ void write_sums(typename Method::Sum* tile, const Work& work, const Method& method, int wide_pitch,
                           int narrow_pitch) {
    int lane = threadIdx.x % 32, wide = threadIdx.x / 32 * 16 + lane / 4, narrow = lane % 4 * 2;
    auto write = [&](int wide_step, int narrow_step) {
        auto* first = tile + wide * wide_step + narrow * narrow_step;
#pragma unroll
        for (int i = 0; i < SUMS; i++)
            first[offset_of_sum(i).x * wide_step + offset_of_sum(i).y * narrow_step] = method.sums[i];
    };
    work.wide_is_b ? write(1, wide_pitch) : write(narrow_pitch, 1);
}

// Leaves the thread block's sums in shared memory, with whether any has failed.
template <typename Method> __device__ void publish(Shared& shared, const Work& work, const Method& method) {
    bool has_failed = vote_at_barrier<MULTIPLIERS>(1, method.has_failed());
    if (threadIdx.x == 0) shared.has_failed = has_failed;
    write_sums(shared.sums<typename Method::Sum>(), work, method, TILE + 4, WIDTH + 4);
    fence_async();
}

// By the surveys of the whole cluster, of which each lane takes one.
__device__ bool has_rounded(const Surveys* surveys, unsigned ranks) {
    constexpr unsigned WARPS = SPLITTERS / 32;
    if (PERSISTENT && surveys->are_settled()) return false;
    unsigned lane = threadIdx.x % 32;
    Surveys all = {};
    if (lane / WARPS < ranks) all = PERSISTENT ? surveys[lane] : of_rank(surveys[lane % WARPS], lane / WARPS);
    all = all.of_warp();
    return parts_would_round(all.wide.traits(TILE), all.narrow.traits(WIDTH));
}

// Computes and stores the piece, unless a sum fails anywhere in the cluster, or has rounded what must be exact.
template <typename Method, Role ROLE>
__device__ bool attempt(Shared& shared, Position& at, const Work& work, const Maps& maps, Piece piece,
                        const Result& c) {
    if constexpr (ROLE == COPIER) {
        copy<Method>(shared, at.raw, work, maps, piece);
    } else if constexpr (ROLE == SPLITTER) {
        split<Method>(shared, at, work, piece, shared.surveys);
    } else if constexpr (ROLE == MULTIPLIER) {
        Method method;
        multiply(shared, at, work, piece, method);
        publish(shared, work, method);
    }
    let_next_kernel_start();
    sync_cluster<true>(shared, work.ranks);
    unsigned lane = threadIdx.x % 32;
    bool has_failed = __any_sync(~0u, lane < work.ranks && of_rank(shared.has_failed, lane));
    if (NEEDS_SURVEY<Method>) has_failed |= has_rounded(shared.surveys, work.ranks);
    if (ROLE == MULTIPLIER && !has_failed) reduce<Method>(shared, work, piece, c);
    sync_cluster<false>(shared, work.ranks);
    return !has_failed;
}
