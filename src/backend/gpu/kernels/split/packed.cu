// The packed product: C from the halves, as hi·hi + (lo·hi + hi·lo) / 2^11 on the tensor cores.
//
// Each thread block stays on its multiprocessor and takes tiles of 128 by 128 in turn. One thread feeds a ring
// of stages by bulk copies, and two warpgroups each multiply 64 rows. Tensor cores truncate as they add, so
// they sum hi·hi over only one block of k, and ordinary f32 adds the blocks up. A third warpgroup checks,
// scales and stores each tile during the next.

#include "barrier.cuh"
#include "drain.cuh"
#include "halves.cuh"
#include "pack.cuh"
#include "schedule.cuh"
#include "slices.cuh"
#include "survey.cuh"
#include "trust.cuh"
#include "wgmma.cuh"

constexpr int PRODUCT_THREADS = 512;
// The sums are looked at after every so many blocks.
constexpr unsigned LOOK_EVERY = 4;

// A block takes two stages: A's lo with B's hi, and then A's hi with B's lo.
struct Stage {
    char a[TILE * LINE_BYTES], b[TILE * LINE_BYTES];
};

struct Shared {
    Stage stages[STAGES];
    ScaledTile tile;
    unsigned row_traits[STORERS / 32], column_traits[STORERS / 32];  // From each warp.
    Barrier full[STAGES], empty[STAGES], staged, drained;
    unsigned blocks[STAGES];  // Of the piece that starts in the stage. None ends the work.
};

// The whole warp looks at each piece, and its first lane copies.
__device__ void feed(Shared& shared, const Packed& a, const Packed& b, Doubts& doubts, const Schedule& schedule,
                     unsigned blocks) {
    Ring<STAGES> ring;
    bool copies = threadIdx.x % 32 == 0;
    auto announce = [&](unsigned blocks) {
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        shared.blocks[ring.stage] = blocks;
    };
    for (unsigned index = blockIdx.x; index < schedule.count; index += gridDim.x) {
        Piece own = schedule.piece(index, blocks);
        if (copies) keep_pace(doubts.tiles_started, index, schedule, blocks);
        if (own.blocks == 0 || is_hopeless(a, b, own.tile, blocks) || !copies) continue;
        int a_bytes = lines_in_tile(a, own.tile.x) * LINE_BYTES, b_bytes = lines_in_tile(b, own.tile.y) * LINE_BYTES;
        const char* from_a = piece(a, own.tile.x, own.first_block, blocks);
        const char* from_b = piece(b, own.tile.y, own.first_block, blocks);
        announce(own.blocks);
#pragma unroll 1
        for (unsigned half = 0; half < 2 * own.blocks; half++, ring.advance(), from_a += a_bytes, from_b += b_bytes) {
            Barrier& full = shared.full[ring.stage];
            shared.empty[ring.stage].wait(ring.parity ^ 1);
            full.arrive_expecting(a_bytes + b_bytes);
            // Lines that a last tile lacks keep old values, which reach only entries outside C.
            bulk_copy(shared.stages[ring.stage].a, from_a + (half % 2 ? -a_bytes : a_bytes), a_bytes, full);
            bulk_copy(shared.stages[ring.stage].b, from_b, b_bytes, full);
        }
    }
    if (!copies) return;
    announce(0);
    shared.full[ring.stage].arrive();
}

// Starts sums = a * b, or sums += a * b, over a block.
template <bool ADD> __device__ void start_block(float (&sums)[SUMS], const char* a, const char* b) {
    u64 of_a = describe(a), of_b = describe(b);
    wgmma_begin();
    wgmma_f16<ADD>(sums, of_a, of_b);
#pragma unroll
    for (int step = 2; step < 8; step += 2) wgmma_f16<true>(sums, of_a + step, of_b + step);
    wgmma_commit();
}

// The tensor cores work on the small terms while each block of hi·hi is added.
__device__ Doubtful multiply(Shared& shared, Ring<STAGES>& ring, unsigned blocks, unsigned all_blocks, int group,
                             float (&sums)[SUMS]) {
    float partial[SUMS], small_terms[SUMS];
    Doubtful doubtful;
    int own_lines = group * 64 * LINE_BYTES;
#pragma unroll
    for (int i = 0; i < SUMS; i++) sums[i] = small_terms[i] = 0.0f;
    pin(small_terms);
#pragma unroll 1
    for (unsigned block = 0; block < blocks; block++, ring.advance()) {
        int first = ring.stage;
        shared.full[first].wait(ring.parity);
        start_block<true>(small_terms, shared.stages[first].a + own_lines, shared.stages[first].b);
        wgmma_wait<1>();
        if (block > 0) shared.empty[ring.behind(1).stage].arrive_as_warp();
        ring.advance();
        const Stage& second = shared.stages[ring.stage];
        shared.full[ring.stage].wait(ring.parity);
        start_block<false>(partial, second.a + own_lines, shared.stages[first].b);
        start_block<true>(small_terms, second.a + own_lines, second.b);
        wgmma_wait<1>();
        pin(partial);
        shared.empty[first].arrive_as_warp();
#pragma unroll
        for (int i = 0; i < SUMS; i++) sums[i] += partial[i];
        if (block % LOOK_EVERY == 0) doubtful.look(sums, all_blocks);
    }
    wgmma_wait();
    pin(small_terms);
    shared.empty[ring.behind(1).stage].arrive_as_warp();
#pragma unroll
    for (int i = 0; i < SUMS; i++) sums[i] = fmaf(small_terms[i], 1 / LO_SCALE, sums[i]);
    return doubtful;
}

// Where the first sum of a multiplier lies in the tile.
__device__ int2 first_sum_of(int thread) { return make_int2(thread / 32 * 16 + thread % 32 / 4, thread % 4 * 2); }

__device__ void compute(Shared& shared, unsigned all_blocks, int group) {
    Ring<STAGES> ring;
    for (unsigned parity = 0;; parity ^= 1) {
        shared.full[ring.stage].wait(ring.parity);
        unsigned blocks = uniform(shared.blocks[ring.stage]);
        if (blocks == 0) return;
        float sums[SUMS];
        Doubtful doubtful = multiply(shared, ring, blocks, all_blocks, group, sums);
        int thread = threadIdx.x;
        // Keeps the compiler from holding the addresses in registers from tile to tile.
        asm volatile("" : "+r"(thread));
        int2 first = first_sum_of(thread);
        shared.drained.wait(parity ^ 1);
#pragma unroll
        for (int i = 0; i < SUMS; i += 2) {
            float* to = &shared.tile.at(first.x, first.y + offset_of_sum(i).y % 32);
            *(float2*)(to + offset_of_sum(i).x * TILE + offset_of_sum(i).y / 32 * 32) = {sums[i], sums[i + 1]};
        }
        shared.tile.doubtful[thread] = doubtful.bits;
        shared.staged.arrive();
    }
}

// Whether a sum that was small at every look is also below what its own lines need.
__device__ bool has_doubts(const Shared& shared, const Packed& a, const Packed& b, Destination to) {
#pragma unroll 1
    for (int thread = threadIdx.x % STORERS; thread < MULTIPLIERS; thread += STORERS) {
        int2 first = first_sum_of(thread);
        for (u64 bits = shared.tile.doubtful[thread]; bits != 0; bits &= bits - 1) {
            int2 offset = offset_of_sum(__ffsll(bits) - 1);
            int row = first.x + offset.x, column = first.y + offset.y;
            if (row >= to.rows || column >= to.columns) continue;
            float least = trusted_from(a.info[to.row + row]) + trusted_from(b.info[to.column + column]);
            if (!(fabsf(shared.tile.at(row, column)) >= least)) return true;
        }
    }
    return false;
}

__device__ void store(Shared& shared, const Packed& a, const Packed& b, const Result& c, Doubts& doubts,
                      const Schedule& schedule, Sums* slices, unsigned blocks) {
    unsigned thread = threadIdx.x % STORERS, lane = thread % 32, parity = 0;
    for (unsigned index = blockIdx.x; index < schedule.count; index += gridDim.x) {
        Piece own = schedule.piece(index, blocks);
        if (own.blocks == 0) continue;
        uint2 tile = own.tile;
        Destination to = {0, tile.x * TILE, tile.y * TILE};
        to.rows = min((unsigned)a.lines - to.row, TILE), to.columns = min((unsigned)b.lines - to.column, TILE);
        LineInfo row = info_of(a, to.row + thread), column = info_of(b, to.column + thread);
        prefetch_addend(c, to);
        // This also waits until no storer reads the last tile's shifts and traits.
        bool is_large = vote_at_barrier<STORERS>(1, max(row.largest, column.largest) >= LARGE);
        shared.tile.row_shifts[thread] = shift_of(row);
        shared.tile.column_shifts[thread] = shift_of(column);
        // A warp holds the information of one group of rows, and of one group of columns.
        unsigned row_traits = __reduce_or_sync(~0u, row.traits());
        unsigned column_traits = __reduce_or_sync(~0u, column.traits());
        if (lane == 0) shared.row_traits[thread / 32] = row_traits, shared.column_traits[thread / 32] = column_traits;
        bool may_doubt = vote_at_barrier<STORERS>(1, trusted_from(row) > 0 || trusted_from(column) > 0);
        // Each lane takes one pair of such groups.
        bool has_rounded =
            __any_sync(~0u, parts_would_round(shared.row_traits[lane % 4], shared.column_traits[lane / 4 % 4]));
        auto doubt = [&] {
            if (thread == 0) doubts.list[atomicAdd(&doubts.count, 1)] = {tile.x, tile.y, is_large || has_rounded};
        };
        if (is_hopeless(a, b, tile, blocks)) {
            if (own.slice == 0) doubt();
            continue;
        }

        shared.staged.wait(parity);
        bool is_whole = index >= schedule.first_whole ||
                        join_slices(shared.tile, slices + own.sliced * schedule.slices, own.slice, schedule.slices,
                                    doubts.slices_done[own.sliced]);
        if (is_whole) {
            bool is_doubted = has_rounded || (may_doubt && vote_at_barrier<STORERS>(1, has_doubts(shared, a, b, to)));
            is_doubted ? doubt() : drain(shared.tile, c, to);
        }
        shared.drained.arrive();
        parity ^= 1;
    }
}

extern "C" __global__ void __launch_bounds__(PRODUCT_THREADS, 1)
    packed(const __grid_constant__ Packed a, const __grid_constant__ Packed b, u64 k, const __grid_constant__ Result c,
           const __grid_constant__ Schedule schedule, Doubts* doubts, Sums* slices) {
    Shared& shared = *(Shared*)__cvta_shared_to_generic(uniform(shared_address(&shared_memory<Shared>())));
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(1);
        shared.empty[threadIdx.x].init(MULTIPLIERS / 32);
    }
    if (threadIdx.x == 0) shared.staged.init(MULTIPLIERS), shared.drained.init(STORERS);
    fence_async();
    __syncthreads();
    wait_for_earlier_kernels();
    let_next_kernel_start();

    unsigned blocks = (k + BLOCK - 1) / BLOCK;
    int group = uniform(threadIdx.x / 128);
    if (group < 2) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
        compute(shared, blocks, group);
    } else if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
        store(shared, a, b, c, *doubts, schedule, slices, blocks);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (uniform(threadIdx.x % 128 < 32)) feed(shared, a, b, *doubts, schedule, blocks);
    }
}
