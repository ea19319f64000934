// The packed product: C from the halves, as hi·hi + (lo·hi + hi·lo) / 2^11 on the tensor cores.
//
// Each thread block stays on its multiprocessor and takes tiles of 128 by 128 in turn. One thread feeds a ring
// of stages by bulk copies, and two warpgroups each multiply 64 rows. Tensor cores truncate as they add, so
// they sum hi·hi over only one block of k, and ordinary f32 adds the blocks up. A third warpgroup checks,
// scales and stores each tile during the next, by what three more warps have read of its lines.

#include "barrier.cuh"
#include "drain.cuh"
#include "halves.cuh"
#include "pack.cuh"
#include "piece_info.cuh"
#include "schedule.cuh"
#include "slices.cuh"
#include "trust.cuh"
#include "wgmma.cuh"

constexpr int PRODUCT_THREADS = 512;
// The warps beside the one that feeds. They take the pieces in turn.
constexpr int READERS = 3;
// The sums are looked at after every so many blocks.
constexpr unsigned LOOK_EVERY = 4;

// A block takes two stages: A's lo with B's hi, and then A's hi with B's lo.
struct Stage {
    char a[TILE * LINE_BYTES], b[TILE * LINE_BYTES];
};

struct Shared {
    Stage stages[STAGES];
    Sums tile;
    PieceInfo infos[READERS];
    Barrier full[STAGES], empty[STAGES], staged, drained, info_read[READERS], info_used[READERS];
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
        wait_for_earlier_kernels();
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

// Where the first sum of a multiplier lies in the tile.
__device__ int2 first_sum_of(int thread) { return make_int2(thread / 32 * 16 + thread % 32 / 4, thread % 4 * 2); }

// Gives the storers the piece that comes after `turn` others.
__device__ void hand_over(Shared& shared, const float (&sums)[SUMS], Doubtful doubtful, unsigned turn) {
    int thread = threadIdx.x;
    // Keeps the compiler from holding the addresses in registers from tile to tile.
    asm volatile("" : "+r"(thread));
    int2 first = first_sum_of(thread);
    shared.drained.wait(turn % 2 ^ 1);
#pragma unroll
    for (int i = 0; i < SUMS; i += 2) {
        float* to = &shared.tile.at(first.x, first.y + offset_of_sum(i).y % 32);
        *(float2*)(to + offset_of_sum(i).x * TILE + offset_of_sum(i).y / 32 * 32) = {sums[i], sums[i + 1]};
    }
    shared.tile.doubtful[thread] = doubtful.bits;
    shared.staged.arrive();
}

// Takes the next block. Afterwards `partial` has its hi·hi, and the last of its small terms are still under way.
// `meanwhile` runs while the tensor cores work on it.
template <bool IS_FIRST, typename Meanwhile>
__device__ void multiply(Shared& shared, Ring<STAGES>& ring, int group, float (&partial)[SUMS],
                         float (&small_terms)[SUMS], Meanwhile meanwhile) {
    int own_lines = group * 64 * LINE_BYTES, first = ring.stage;
    shared.full[first].wait(ring.parity);
    start_block<!IS_FIRST>(small_terms, shared.stages[first].a + own_lines, shared.stages[first].b);
    if (!IS_FIRST) {
        wgmma_wait<1>();
        shared.empty[ring.behind(1).stage].arrive_as_warp();
    }
    ring.advance();
    const Stage& second = shared.stages[ring.stage];
    shared.full[ring.stage].wait(ring.parity);
    start_block<false>(partial, second.a + own_lines, shared.stages[first].b);
    start_block<true>(small_terms, second.a + own_lines, second.b);
    meanwhile();
    wgmma_wait<1>();
    pin(partial);
    shared.empty[first].arrive_as_warp();
    ring.advance();
}

// The tensor cores work on the small terms while each block of hi·hi is added, and on a piece's first block
// while the piece before is handed over.
__device__ void compute(Shared& shared, unsigned all_blocks, int group) {
    Ring<STAGES> ring;
    float sums[SUMS] = {}, partial[SUMS] = {}, small_terms[SUMS] = {};
    Doubtful doubtful;
    unsigned turn = 0;
    for (;; turn++) {
        shared.full[ring.stage].wait(ring.parity);
        unsigned blocks = uniform(shared.blocks[ring.stage]);
        if (blocks == 0) break;
        multiply<true>(shared, ring, group, partial, small_terms, [&] {
            if (turn > 0) hand_over(shared, sums, doubtful, turn - 1);
        });
#pragma unroll
        for (int i = 0; i < SUMS; i++) sums[i] = 0.0f + partial[i];
        doubtful = {};
        doubtful.look(sums, all_blocks);
#pragma unroll 1
        for (unsigned block = 1; block < blocks; block++) {
            multiply<false>(shared, ring, group, partial, small_terms, [] {});
#pragma unroll
            for (int i = 0; i < SUMS; i++) sums[i] += partial[i];
            if (block % LOOK_EVERY == 0) doubtful.look(sums, all_blocks);
        }
        wgmma_wait();
        pin(small_terms);
        shared.empty[ring.behind(1).stage].arrive_as_warp();
#pragma unroll
        for (int i = 0; i < SUMS; i++) sums[i] = fmaf(small_terms[i], 1 / LO_SCALE, sums[i]);
    }
    if (turn > 0) hand_over(shared, sums, doubtful, turn - 1);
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

__device__ void read_infos(Shared& shared, const Packed& a, const Packed& b, const Schedule& schedule, unsigned blocks,
                           unsigned reader) {
    unsigned parity = 1;
    for (unsigned index = reader * gridDim.x + blockIdx.x; index < schedule.count; index += READERS * gridDim.x) {
        Piece piece = schedule.piece(index, blocks);
        shared.info_used[reader].wait(parity);
        wait_for_earlier_kernels();
        shared.infos[reader].read(a, b, piece, blocks);
        shared.info_read[reader].arrive();
        parity ^= 1;
    }
}

__device__ void store(Shared& shared, const Packed& a, const Packed& b, const Result& c, Doubts& doubts,
                      const Schedule& schedule, Sums* slices) {
    Ring<READERS> ring;
    unsigned parity = 0;
    wait_for_earlier_kernels();
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < schedule.count; index += gridDim.x, ring.advance()) {
        const PieceInfo& info = shared.infos[ring.stage];
        shared.info_read[ring.stage].wait(ring.parity);
        auto doubt = [&] {
            if (threadIdx.x % STORERS == 0) doubts.list[atomicAdd(&doubts.count, 1)] = info.doubt;
        };
        if (uniform(info.is_multiplied)) {
            Destination to = {0, uniform(info.doubt.row) * TILE, uniform(info.doubt.column) * TILE};
            to.rows = min((unsigned)a.lines - to.row, TILE), to.columns = min((unsigned)b.lines - to.column, TILE);
            prefetch_addend(c, to);
            shared.staged.wait(parity);
            bool is_whole = index >= schedule.first_whole ||
                            join_slices(shared.tile, slices + info.sliced * schedule.slices, info.slice,
                                        schedule.slices, doubts.slices_done[info.sliced]);
            if (uniform(is_whole)) {
                bool is_doubted = uniform(info.is_doubted);
                if (!is_doubted && uniform(info.may_doubt))
                    is_doubted = vote_at_barrier<STORERS>(1, has_doubts(shared, a, b, to));
                uniform(is_doubted) ? doubt() : drain(info.scale(shared.tile), c, to);
            }
            shared.drained.arrive();
            parity ^= 1;
        } else if (uniform(info.is_doubted)) {
            doubt();
        }
        shared.info_used[ring.stage].arrive();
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
    if (threadIdx.x < READERS) shared.info_read[threadIdx.x].init(32), shared.info_used[threadIdx.x].init(STORERS);
    if (threadIdx.x == 0) shared.staged.init(MULTIPLIERS), shared.drained.init(STORERS);
    fence_async();
    __syncthreads();
    let_next_kernel_start();

    // Each role waits for the packing pass only where it first needs that, and gets ready meanwhile.
    unsigned blocks = (k + BLOCK - 1) / BLOCK;
    int group = uniform(threadIdx.x / 128);
    if (group < 2) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
        compute(shared, blocks, group);
    } else if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
        store(shared, a, b, c, *doubts, schedule, slices);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        unsigned warp = uniform(threadIdx.x % 128 / 32);
        if (warp == READERS) feed(shared, a, b, *doubts, schedule, blocks);
        if (warp < READERS) read_infos(shared, a, b, schedule, blocks, warp);
    }
}
