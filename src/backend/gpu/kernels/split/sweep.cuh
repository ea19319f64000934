// The fused product's walk along k, which splits the operands on their way to the tensor cores.
//
// One warpgroup, the copiers, brings blocks of both operands into a ring of stages. Another, the splitters,
// splits the narrow one into a ring of parts, and surveys both. Two more, the multipliers, each split 64 wide
// lines in registers.

#pragma once

#include "arithmetic.cuh"
#include "barrier.cuh"
#include "common.cuh"
#include "stage.cuh"
#include "survey.cuh"

// Whether this is a part of `persistent.cu`.
#ifndef PERSISTENT
#define PERSISTENT 0
#endif

constexpr int SPLITTERS = 128;
enum Role { MULTIPLIER, SPLITTER, COPIER, STORER };
// The length of the ring of parts.
constexpr int AHEAD = PERSISTENT ? 4 : HOPPER && WIDTH < 128 ? 3 : 2;

struct Work {
    Source wide, narrow;
    union {
        const Doubts* doubts;  // With `REDO`, the only tiles to compute.
        double* subtotals;     // A C for each cluster of a tile, if there are several. Rows are whole fours.
    };
    Tiles tiles;
    unsigned k, batch;
    union {
        unsigned slice_depth;  // A multiple of `BLOCK`.
        unsigned run;          // With `PERSISTENT`, how many tiles along the wide operand `tiles` counts as one.
    };
    unsigned ranks, clusters;  // The thread blocks of a cluster, and the clusters of a tile.
    unsigned wide_is_b;

    __device__ bool threads_copy() const {
        return wide.transport != BY_TENSOR_MAP || narrow.transport != BY_TENSOR_MAP;
    }
    __device__ unsigned rows() const { return wide_is_b ? narrow.lines : wide.lines; }
    __device__ unsigned columns() const { return wide_is_b ? wide.lines : narrow.lines; }
    __device__ unsigned fours() const { return (columns() + 3) / 4; }
};

struct Maps {
    TensorMap wide, narrow;
};

// One thread block's piece of the work.
struct Piece {
    unsigned batch, first_wide, first_narrow, cluster, rank, first_k;
    int blocks;
};

// What is redone has been surveyed by the packed product. (With a second survey, NVRTC 12.1 crashes.)
template <typename Method> constexpr bool NEEDS_SURVEY = Method::CAN_FAIL && !REDO;

struct alignas(16) Surveys {
    Survey wide, narrow;

    // Whether no further entry can make the product one that parts would round.
    __device__ bool are_settled() const {
        return !wide.may_select(TILE) && !narrow.may_select(WIDTH) && (wide.has_fractions() || narrow.has_fractions());
    }

    __device__ Surveys of_warp() const { return {wide.of_warp(), narrow.of_warp()}; }
};

// The entries to a row of each kind of tile. The padding keeps the multipliers' stores free of bank conflicts.
constexpr int WIDE_ROW = TILE + 4, NARROW_ROW = WIDTH + 8;

// What the persistent product hands from its multipliers to its storers.
struct Handover {
    // The most tiles that a thread block takes.
    static constexpr int MOST_TILES = 512;
    // The splitters are at most this many tiles ahead of the storers.
    static constexpr int LEAD = AHEAD + 4;

    alignas(16) float sums[TILE * NARROW_ROW];
    Surveys surveys[LEAD][SPLITTERS / 32];
    Barrier staged, drained;
    unsigned has_failed[MULTIPLIERS / 32];
    // Which of the thread block's tiles need f64.
    unsigned failures;
    unsigned short failed[MOST_TILES];
};

struct Shared {
    Parts parts[AHEAD];
    WideStage wide[STAGES];
    NarrowStage narrow[STAGES];
#if PERSISTENT
    Handover handover;
#endif
    Surveys surveys[SPLITTERS / 32];
    Barrier copied[STAGES], split[AHEAD], multiplied[STAGES], met;
    bool has_failed;
    // Whether the first block has failed. It is written before that block counts as multiplied, and is
    // volatile so that the compiler does not load it ahead in every block.
    volatile unsigned is_hopeless;

    // After a sweep the rings hold the tile, in the order of C, with four more entries to a row.
    template <typename T> __device__ T* sums() const {
        static_assert(TILE * (WIDTH + 4) * sizeof(double) <= sizeof parts + sizeof wide, "the tile does not fit");
        return (T*)this;
    }
};

// Where the next block lies. It carries on from sweep to sweep.
struct Position {
    Ring<STAGES> raw;
    Ring<AHEAD> parts;

    __device__ void advance() { raw.advance(), parts.advance(); }
};

// A long sweep that fails in its first block, as where whole lines are NaN, ends after those that are under way.
// The narrowest sweeps have no time to spare for the test, and persistent ones cannot stop the others in time.
template <typename Method> __device__ bool may_give_up(Piece piece) {
    return WIDTH > 32 && !PERSISTENT && Method::CAN_FAIL && piece.blocks > 2 * STAGES;
}

// For the copiers and the splitters, which by this block have waited for the first to be multiplied.
template <typename Method> __device__ bool gives_up(const Shared& shared, Piece piece, int block) {
    return block == STAGES && may_give_up<Method>(piece) && uniform(shared.is_hopeless);
}

// It `has_parts` if the ring holds those of the piece already, each in its place.
template <typename Method>
__device__ void copy(Shared& shared, Ring<STAGES>& raw, const Work& work, const Maps& maps, Piece piece,
                     bool has_parts = false) {
    if (!work.threads_copy() && uniform(threadIdx.x % COPIERS >= 32)) return;
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int block = 0; block < piece.blocks; block++, raw.advance()) {
        shared.multiplied[raw.stage].wait(raw.parity ^ 1);
        if (gives_up<Method>(shared, piece, block)) return;
        WideStage& wide = shared.wide[raw.stage];
        NarrowStage& narrow = shared.narrow[raw.stage];
        Barrier& copied = shared.copied[raw.stage];
        unsigned first_k = piece.first_k + block * BLOCK;
#if HOPPER
        // No lane may still be waiting when this block is done too, and the parity is back.
        __syncwarp();
        if (threadIdx.x % COPIERS == 0) {
            unsigned narrow_bytes = has_parts ? 0 : NarrowStage::bulk_bytes(work.narrow);
            copied.arrive_expecting(WideStage::bulk_bytes(work.wide) + narrow_bytes);
            wide.copy_in_bulk(work.wide, maps.wide, piece.batch, piece.first_wide, first_k, copied);
            if (!has_parts)
                narrow.copy_in_bulk(work.narrow, maps.narrow, piece.batch, piece.first_narrow, first_k, copied);
        }
#endif
        if (work.threads_copy()) {
            wide.copy(work.wide, piece.batch, piece.first_wide, first_k, work.k);
            if (!has_parts) narrow.copy(work.narrow, piece.batch, piece.first_narrow, first_k, work.k);
            copied.arrive_after_copies();
        }
    }
}

template <typename Method, bool ALONG_K> __device__ void split_narrow(const NarrowStage& stage, Parts& parts) {
    constexpr int COUNT = WIDTH * 8 / SPLITTERS, AT_ONCE = COUNT < 4 ? COUNT : 4;
    int line = threadIdx.x % WIDTH;
#pragma unroll
    for (int round = 0; round < COUNT; round += AT_ONCE) {
        int first = threadIdx.x % SPLITTERS / WIDTH * COUNT + round;
        float4 chunks[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) chunks[i] = stage.chunk(ALONG_K, line, first + i);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            uint4 hi, lo;
            Method::split(chunks[i].x, hi.x, lo.x);
            Method::split(chunks[i].y, hi.y, lo.y);
            Method::split(chunks[i].z, hi.z, lo.z);
            Method::split(chunks[i].w, hi.w, lo.w);
            *(uint4*)(parts.hi + swizzled(line, first + i)) = hi;
            *(uint4*)(parts.lo + swizzled(line, first + i)) = lo;
        }
    }
}

// Looks at a block until the surveys are settled, and tells whether they are. Each warp takes two chunks of
// every line, so that with ordinary operands all warps settle at their first look. Its first lane keeps
// `of_warp`, in shared memory, as the splitters have no registers to spare.
//
// The narrow lines of a persistent product may meet other wide ones, when they are no longer there to look at.
// So their survey has to be settled whatever those are.
__device__ bool survey(Shared& shared, int stage, const Work& work, Surveys& of_warp, bool has_narrow) {
    int thread = threadIdx.x % SPLITTERS;
    // Keeps the compiler from holding the addresses in registers from block to block.
    asm volatile("" : "+r"(thread));
    int first_chunk = thread / 32 * 2, lane = thread % 32;
    __syncwarp();
    auto look = [&](Survey& survey, const auto& block, bool along_k, int line) {
        float4 first = block.chunk(along_k, line, first_chunk), second = block.chunk(along_k, line, first_chunk + 1);
        survey.look({first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w});
    };
    Surveys surveys = of_warp;
    if (lane > 0) surveys.wide.nonzeros = surveys.narrow.nonzeros = 0;
    __syncwarp();
    bool is_settled = false;
#pragma unroll 1
    for (int first_line = 0; first_line < TILE && !is_settled; first_line += 32) {
        int line = first_line + lane;
        look(surveys.wide, shared.wide[stage], work.wide.along_k, line);
        if (has_narrow && line < WIDTH) look(surveys.narrow, shared.narrow[stage], work.narrow.along_k, line);
        bool is_narrow_known = surveys.narrow.has_fractions() && surveys.narrow.has_low_parts();
        bool is_narrow_kept = PERSISTENT && has_narrow && work.run > 1;
        is_settled = __any_sync(~0u, surveys.are_settled() && (is_narrow_known || !is_narrow_kept));
    }
    surveys = surveys.of_warp();
    if (lane == 0) of_warp = surveys;
    return is_settled;
}

// If the ring holds the parts of the piece already, `before` are the surveys of the piece that it had them for.
template <typename Method>
__device__ void split(Shared& shared, Position& at, const Work& work, Piece piece, Surveys* surveys,
                      const Surveys* before = nullptr) {
    Ring<STAGES> earlier = at.raw.behind(AHEAD);
    unsigned warp = threadIdx.x % SPLITTERS / 32;
    Surveys& of_warp = surveys[warp];
    bool is_settled = !NEEDS_SURVEY<Method>;
    if (!is_settled && threadIdx.x % 32 == 0) of_warp = {{}, before ? before[warp].narrow : Survey{}};
#pragma unroll 1
    for (int block = 0; block < piece.blocks; block++, at.advance(), earlier.advance()) {
        // For the block that last had these parts.
        shared.multiplied[earlier.stage].wait(earlier.parity);
        if (gives_up<Method>(shared, piece, block)) return;
        shared.copied[at.raw.stage].wait(at.raw.parity);
        const NarrowStage& stage = shared.narrow[at.raw.stage];
        Parts& parts = shared.parts[at.parts.stage];
        if (!before)
            work.narrow.along_k ? split_narrow<Method, true>(stage, parts) : split_narrow<Method, false>(stage, parts);
        if (!is_settled) is_settled = survey(shared, at.raw.stage, work, of_warp, !before);
        fence_async();
        shared.split[at.parts.stage].arrive();
    }
}

template <typename Method>
__device__ void multiply(Shared& shared, Position& at, const Work& work, Piece piece, Method& method) {
    // The narrowest sweep is bound by latency, so it loads each block during the one before. In the others that
    // costs more than it saves.
    constexpr bool LOADS_AHEAD = HOPPER && WIDTH == 16 && Method::CAN_FAIL;
    unsigned entries[4][4];
    auto load = [&](Ring<STAGES> raw) {
        shared.copied[raw.stage].wait(raw.parity);
        shared.wide[raw.stage].fragments(work.wide.along_k, entries);
    };
    int blocks = piece.blocks;
    if (LOADS_AHEAD && blocks > 0) load(at.raw);
#pragma unroll 1
    for (int block = 0; block < blocks; block++, at.advance()) {
        if (!LOADS_AHEAD) load(at.raw);
        Fragments fragments = Method::prepare(entries);
        shared.split[at.parts.stage].wait(at.parts.parity);
        method.start(fragments, shared.parts[at.parts.stage]);
        if (LOADS_AHEAD && block + 1 < blocks) {
            Ring<STAGES> next = at.raw;
            next.advance();
            load(next);
        }
        method.finish();
        if (block == 0 && may_give_up<Method>(piece)) {
            bool is_hopeless = uniform(vote_at_barrier<MULTIPLIERS>(1, method.has_block_failed()));
            if (threadIdx.x == 0) shared.is_hopeless = is_hopeless;
            if (is_hopeless) blocks = STAGES;
        }
        shared.multiplied[at.raw.stage].arrive();
        method.add();
    }
}
