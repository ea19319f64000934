// The packing pass: finds each line's largest entry, surveys each group of lines, and writes the halves.
//
// A cluster takes groups of lines of both operands in turn, and each of its thread blocks takes spans of k in
// turn. The last span stays in registers while the cluster agrees on the largest entries, so up to k = 4096 an
// operand is read only once. Meanwhile the next span is on its way to shared memory.

#pragma once

#include "barrier.cuh"
#include "common.cuh"
#include "halves.cuh"
#include "span.cuh"
#include "survey.cuh"

constexpr int MOST_RANKS = 8;
constexpr int PACK_SHARED_BYTES = 73 << 10;

// What a thread block tells the others of its cluster, for each line.
struct alignas(16) Report {
    unsigned largest;
    unsigned tally;  // Of the group before, as it is counted while the halves are written.
    Survey survey;   // Of the whole group.
};

struct PackShared {
    Span span;
    LineInfo own[GROUP];
    Survey survey;
    // A thread block can be one exchange ahead of another.
    Report reports[2][MOST_RANKS][GROUP];
    Barrier reported[2];

    // Fills `reports[turn % 2]`. A cluster's barrier would wait for the stores and the copies under way.
    __device__ void exchange(unsigned turn, unsigned rank, unsigned ranks) {
        Barrier& done = reported[turn % 2];
        __syncthreads();
        if (threadIdx.x < GROUP) {
            Report& report = reports[turn % 2][rank][threadIdx.x];
            uint4 words = {own[threadIdx.x].largest, own[threadIdx.x].tally, survey.seen, survey.nonzeros};
            __syncwarp();
            own[threadIdx.x] = {};
            if (threadIdx.x == 0) survey = {};
            (uint4&)report = words;
            for (unsigned other = 0; other < ranks; other++) {
                if (other != rank) send(&report, words, done, other);
            }
            done.arrive_expecting((ranks - 1) * sizeof(Report));
        }
        done.wait(turn / 2 % 2);
    }
};

__device__ unsigned round_to_halves(float first, float second) {
    unsigned packed;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(second), "f"(first));
    return packed;
}

// Gives the hi and the lo of two scaled entries.
__device__ uint2 halves_of(float first, float second) {
    unsigned hi = round_to_halves(first, second);
    float2 held;
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(held.x), "=f"(held.y)
        : "r"(hi));
    return {hi, round_to_halves((first - held.x) * LO_SCALE, (second - held.y) * LO_SCALE)};
}

// How a line is scaled.
struct Scale {
    float factor;
    // An entry is inexact if its `rank` is below this.
    unsigned least_held;

    // It keeps the order of magnitudes, except that zeros come last.
    __device__ static unsigned rank(float entry) { return __float_as_uint(entry) * 2 - 1; }
};

// Gives what the entries add to their line's tally.
__device__ unsigned write_halves(const float (&entries)[8], Scale scale, char* hi, unsigned to_lo) {
    uint2 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) pairs[i] = halves_of(entries[2 * i] * scale.factor, entries[2 * i + 1] * scale.factor);
    *(uint4*)hi = {pairs[0].x, pairs[1].x, pairs[2].x, pairs[3].x};
    *(uint4*)(hi + to_lo) = {pairs[0].y, pairs[1].y, pairs[2].y, pairs[3].y};
    // From 2^9 on, the two highest bits of an f16's exponent are set.
    unsigned both = 0, least = ~0u;
#pragma unroll
    for (uint2 pair : pairs) both |= pair.x & pair.x << 1;
    unsigned tally = both & 0x40004000 ? LineInfo::PEAK : 0;
#pragma unroll
    for (float entry : entries) least = min(least, Scale::rank(entry));
    if (__builtin_expect(least < scale.least_held, false)) {
#pragma unroll
        for (float entry : entries) tally += Scale::rank(entry) < scale.least_held;
    }
    return tally;
}

__device__ unsigned largest_of_eight_lanes(unsigned value) {
#pragma unroll
    for (int lanes = 1; lanes < 8; lanes *= 2) value = max(value, __shfl_xor_sync(~0u, value, lanes));
    return value;
}

// A NaN counts as the largest. As integers, magnitudes keep their order, with infinities and NaNs on top.
__device__ void raise_to(unsigned& largest, const float (&entries)[8]) {
#pragma unroll
    for (float entry : entries) asm("max.NaN.f32 %0, %0, %1;" : "+f"((float&)largest) : "f"(fabsf(entry)));
}

// One thread block's walk through the spans.
struct Packer {
    PackShared& shared;
    const Packed &a, &b;
    int k, span_blocks, rank, ranks;
    Patch patches[ROUNDS];

    __device__ unsigned groups_of_a() const { return (a.lines + GROUP - 1) / GROUP; }
    __device__ unsigned groups() const { return groups_of_a() + (b.lines + GROUP - 1) / GROUP; }
    __device__ const Packed& operand(unsigned group) const { return group < groups_of_a() ? a : b; }
    __device__ unsigned first_line(unsigned group) const {
        return (group < groups_of_a() ? group : group - groups_of_a()) * GROUP;
    }
    __device__ int blocks() const { return (k + BLOCK - 1) / BLOCK; }
    __device__ int blocks_in(int span) const { return min(span_blocks, blocks() - span * span_blocks); }

    __device__ void fetch(unsigned group, int span) {
        if (group >= groups()) return;
        shared.span.copy(operand(group), first_line(group), span * span_blocks * BLOCK, blocks_in(span), k);
    }

    // Moves what was fetched into registers, which frees the shared memory.
    __device__ void take(unsigned group, int span) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            if (Patch::block(round) < blocks_in(span))
                shared.span.read(operand(group).k_step == 1, round, patches[round]);
        }
        __syncthreads();
    }

    __device__ void look(int span) {
        unsigned largest[4] = {};
        Survey survey = {};
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            if (Patch::block(round) >= blocks_in(span)) continue;
#pragma unroll
            for (int i = 0; i < 4; i++) raise_to(largest[i], patches[round].values[i]);
#pragma unroll
            for (int i = 0; i < 4; i++) survey.look(patches[round].values[i]);
        }
        survey = survey.of_warp();
        if (threadIdx.x % 32 == 0) {
            atomicOr(&shared.survey.seen, survey.seen);
            atomicAdd(&shared.survey.nonzeros, survey.nonzeros);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            largest[i] = largest_of_eight_lanes(largest[i]);
            if (Patch::chunk() == 0) atomicMax(&shared.own[Patch::first_line() + i].largest, largest[i]);
        }
    }

    __device__ void write(unsigned group, int span, const Report (*reports)[GROUP]) {
        unsigned line = first_line(group) + Patch::first_line(), tile = line / TILE;
        unsigned lines = lines_in_tile(operand(group), tile);
        char* first = piece(operand(group), tile, span * span_blocks + Patch::block(0), blocks());
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int chunk = Patch::chunk(), in_group = Patch::first_line() + i;
            LineInfo info = {largest_of_eight_lanes(chunk < ranks ? reports[chunk][in_group].largest : 0)};
            if (line % TILE >= lines) continue;
            int shift = shift_of(info);
            // Then the factor or its inverse is no normal f32.
            if (__builtin_expect(shift > 126, false)) {
#pragma unroll
                for (int at = 0; at < ROUNDS * 8; at++) patches[at / 8].values[i][at % 8] *= 0x1p64f;
                shift -= 64;
            }
            // A line with an infinity or a NaN becomes NaNs, which the product doubts.
            Scale scale = {__int_as_float(is_finite(info) ? shift + 127 << 23 : 0x7fffffff)};
            scale.least_held = is_finite(info) ? Scale::rank(__int_as_float(127 - shift << 23) * FULLY_HELD) : 0;
#pragma unroll
            for (int round = 0; round < ROUNDS; round++) {
                if (Patch::block(round) >= blocks_in(span)) continue;
                char* hi = first + (round * 4 * 2 * lines * LINE_BYTES + swizzled(line % TILE + i, chunk));
                info.tally += write_halves(patches[round].values[i], scale, hi, lines * LINE_BYTES);
            }
            if (info.tally != 0) atomicAdd(&shared.own[in_group].tally, info.tally);
        }
    }
};

// The first warp of a cluster, whose lanes each write a line's information once its tally is in.
struct Recorder {
    LineInfo* place = nullptr;
    LineInfo info = {};

    __device__ void add(const Report (*reports)[GROUP], unsigned ranks, LineInfo* next_place) {
        unsigned largest = 0;
        Survey survey = {};
        for (unsigned rank = 0; rank < ranks; rank++) {
            Report report = reports[rank][threadIdx.x];
            info.tally += report.tally;
            largest = max(largest, report.largest);
            survey = {survey.seen | report.survey.seen, survey.nonzeros + report.survey.nonzeros};
        }
        if (place) *place = info;
        place = next_place;
        info = {largest, survey.traits(GROUP) * LineInfo::TRAITS};
    }
};

// Each rank has at least one span of `span_blocks`.
extern "C" __global__ void __launch_bounds__(PACK_THREADS, 2)
    pack(const __grid_constant__ Packed a, const __grid_constant__ Packed b, u64 k, Doubts* doubts, unsigned ranks,
         unsigned span_blocks) {
    PackShared& shared = shared_memory<PackShared, PACK_SHARED_BYTES>();
    if (threadIdx.x < GROUP) shared.own[threadIdx.x] = {};
    if (threadIdx.x == 0) shared.survey = {};
    if (threadIdx.x < 2) shared.reported[threadIdx.x].init(GROUP);
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
    wait_for_earlier_kernels();
    let_next_kernel_start();
    static_assert(Doubts::MOST_SLICED == PACK_THREADS, "a thread clears one count");
    if (blockIdx.x == 0) doubts->slices_done[threadIdx.x] = 0;
    if (blockIdx.x == 0 && threadIdx.x == 0) doubts->count = doubts->tiles_started = 0;

    int rank = blockIdx.x % ranks;
    unsigned group = blockIdx.x / ranks, clusters = gridDim.x / ranks, turn = 0;
    Packer packer = {shared, a, b, (int)k, (int)span_blocks, rank, (int)ranks};
    Recorder recorder;
    bool records = rank == 0 && threadIdx.x < GROUP;
    // The spans are looked at in one direction and written in the other, so the last is read only once.
    int last = (packer.blocks() - 1 - rank * span_blocks) / (ranks * span_blocks);
    auto span_at = [&](int step) { return rank + (last - abs(last - step)) * ranks; };
    packer.fetch(group, rank);
    asm volatile("barrier.cluster.wait;" ::: "memory");
    for (; group < packer.groups(); group += clusters, turn++) {
#pragma unroll 1
        for (int step = 0; step <= 2 * last; step++) {
            packer.take(group, span_at(step));
            bool is_last = step == 2 * last;
            packer.fetch(is_last ? group + clusters : group, span_at(is_last ? 0 : step + 1));
            if (step <= last) packer.look(span_at(step));
            if (step == last) shared.exchange(turn, rank, ranks);
            if (step >= last) packer.write(group, span_at(step), shared.reports[turn % 2]);
        }
        const Packed& operand = packer.operand(group);
        unsigned line = packer.first_line(group) + threadIdx.x;
        if (records)
            recorder.add(shared.reports[turn % 2], ranks, line < operand.lines ? &operand.info[line] : nullptr);
    }
    shared.exchange(turn, rank, ranks);
    if (records) recorder.add(shared.reports[turn % 2], ranks, nullptr);
}
