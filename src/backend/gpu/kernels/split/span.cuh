// How the packing pass brings a span of a group of lines into shared memory, and reads it there.

#pragma once

#include "barrier.cuh"
#include "common.cuh"
#include "halves.cuh"

constexpr int PACK_THREADS = 256;
constexpr int GROUP = 32;
// The warps take four blocks at once, and do so this many times in a span.
constexpr int ROUNDS = 2;
constexpr int SPAN = ROUNDS * 4 * BLOCK;

// One chunk of the halves for four lines. Eight neighbouring lanes share the lines. Chunk c has the entries
// 4 c to 4 c + 3 of each half of a block: any order will do that both operands share.
struct Patch {
    float values[4][8];

    __device__ static int chunk() { return threadIdx.x % 8; }
    __device__ static int first_line() { return threadIdx.x % 64 / 8 * 4; }
    __device__ static int block(int round) { return round * 4 + threadIdx.x / 64; }
};

// It lies as in the operand: by lines, or else by k with swizzled chunks.
struct Span {
    alignas(16) float values[GROUP * SPAN];

    // Starts this thread's share of the copy of so many blocks. What lies outside the operand becomes zeros.
    __device__ void copy(const Operand& operand, unsigned first_line, int first_k, int blocks, int k) {
        const float* from = operand.values + first_line * operand.line_step + first_k * operand.k_step;
        int lines = min((unsigned)operand.lines - first_line, GROUP), depth = min(k - first_k, blocks * BLOCK);
        bool along_k = operand.k_step == 1;
        u64 step = along_k ? operand.line_step : operand.k_step;
        if (((u64)from / 4 | step | (along_k ? depth : lines)) % 4 == 0) {
            along_k ? copy_by_lines<4>(from, step, lines, depth, blocks)
                    : copy_by_k<4>(from, step, lines, depth, blocks);
        } else {
            along_k ? copy_by_lines<1>(from, step, lines, depth, blocks)
                    : copy_by_k<1>(from, step, lines, depth, blocks);
        }
    }

    template <int RUN> __device__ void copy_by_lines(const float* from, u64 step, int lines, int depth, int blocks) {
        constexpr int ACROSS = BLOCK / RUN, DOWN = PACK_THREADS / ACROSS;
        int line = threadIdx.x / ACROSS, at = threadIdx.x % ACROSS * RUN;
        from += line * step;
#pragma unroll 2
        for (; at < blocks * BLOCK; at += BLOCK) {
#pragma unroll
            for (int i = 0; i < GROUP; i += DOWN) {
                copy_or_clear<RUN>(shared_address(&values[(line + i) * SPAN + at]), from + i * step + at,
                                   line + i < lines && at < depth);
            }
        }
    }

    __device__ static int place_by_k(int line, int at) { return at * GROUP + (line ^ (at & 28)); }

    template <int RUN> __device__ void copy_by_k(const float* from, u64 step, int lines, int depth, int blocks) {
        constexpr int ACROSS = GROUP / RUN, DOWN = PACK_THREADS / ACROSS;
        int line = threadIdx.x % ACROSS * RUN, first = threadIdx.x / ACROSS;
        from += first * step + line;
        depth = line < lines ? depth - first : 0;
#pragma unroll 2
        for (int at = 0; at < blocks * BLOCK; at += BLOCK) {
#pragma unroll
            for (int i = 0; i < BLOCK; i += DOWN, from += DOWN * step) {
                copy_or_clear<RUN>(shared_address(&values[place_by_k(line, first + i) + at * GROUP]), from,
                                   at + i < depth);
            }
        }
    }

    __device__ void read(bool along_k, int round, Patch& patch) const {
        int line = Patch::first_line(), at = Patch::block(round) * BLOCK + Patch::chunk() * 4;
        if (along_k) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float4 four = (const float4&)values[(line + i / 2) * SPAN + at + i % 2 * 32];
                float* to = &patch.values[i / 2][i % 2 * 4];
                to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
            }
        } else {
#pragma unroll
            for (int j = 0; j < 8; j++) {
                float4 four = (const float4&)values[place_by_k(line, at) + (j / 4 * 32 + j % 4) * GROUP];
                auto& to = patch.values;
                to[0][j] = four.x, to[1][j] = four.y, to[2][j] = four.z, to[3][j] = four.w;
            }
        }
    }
};
