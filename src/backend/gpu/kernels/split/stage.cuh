// How the fused product brings blocks of f32 into shared memory, and reads them there.

#pragma once

#include "barrier.cuh"
#include "common.cuh"

constexpr int COPIERS = 128;
constexpr int BLOCK = LINE_BYTES / 4;

// Four matrices of 8 lines by 4 words. Lane l gives the address of line l % 8 of matrix l / 8, and
// gets word l % 4 of line l / 4 of each.
__device__ void load_matrices(unsigned (&words)[4], unsigned line) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(line)
                 : "memory");
}

// How an operand is copied: by the threads, 4 or 16 bytes at a time, or by the copy engine.
enum Transport : unsigned { BY_WORDS, BY_CHUNKS, BY_TENSOR_MAP };

struct Source : Operand {
    Transport transport;
    unsigned short along_k;      // Whether a line is contiguous.
    unsigned short is_streamed;  // Whether it is read only once, and is too large to stay in the cache.
};

// A block of `LINES` lines, lying as it does in the operand: as swizzled lines, or else with `PITCH`
// entries for each k.
template <int LINES, int PITCH> struct Stage {
    float values[BLOCK * PITCH];

    // Entries 4 chunk to 4 chunk + 3 of a line.
    __device__ float4 chunk(bool along_k, int line, int chunk) const {
        if (along_k) return *(const float4*)((const char*)values + swizzled(line, chunk));
        const float* first = &values[chunk * 4 * PITCH + line];
        return make_float4(first[0], first[PITCH], first[2 * PITCH], first[3 * PITCH]);
    }

    // The warp's 16 lines as the left operand of four matrix instructions.
    __device__ void fragments(bool along_k, unsigned (&words)[4][4]) const {
        int lane = threadIdx.x % 32, first_line = threadIdx.x / 32 * 16;
        if (along_k) {
            unsigned first = swizzled(first_line + lane % 16, lane / 16);
#pragma unroll
            for (int step = 0; step < 4; step++) {
                load_matrices(words[step], shared_address(values) + (first ^ step * 32));
            }
        } else {
            const float* first = &values[lane % 4 * PITCH + first_line + lane / 4];
#pragma unroll
            for (int i = 0; i < 16; i++) words[i / 4][i % 4] = __float_as_uint(first[i / 2 * 4 * PITCH + i % 2 * 8]);
        }
    }

    // Starts this thread's share of the copy, unless the copy engine does it. What lies outside the
    // operand becomes zeros.
    __device__ void copy(const Source& source, unsigned batch, unsigned first_line, unsigned first_k, unsigned k) {
        if (source.transport == BY_TENSOR_MAP) return;
        const float* from =
            source.values + batch * source.batch_step + first_line * source.line_step + first_k * source.k_step;
        int lines = source.lines - first_line, depth = k - first_k;
        if (!HOPPER && source.transport == BY_CHUNKS) {
            source.along_k ? copy<4, true>(from, source.line_step, lines, depth)
                           : copy<4, false>(from, source.k_step, depth, lines);
        } else {
            source.along_k ? copy<1, true>(from, source.line_step, lines, depth)
                           : copy<1, false>(from, source.k_step, depth, lines);
        }
    }

    // A "row" is contiguous in memory: a line, or the lines' entries at one k.
    template <int RUN, bool ALONG_K> __device__ void copy(const float* from, unsigned row_step, int rows, int length) {
        constexpr int ROWS = ALONG_K ? LINES : BLOCK, LENGTH = ALONG_K ? BLOCK : LINES,
                      AT_ONCE = COPIERS * RUN / LENGTH;
        int first_row = threadIdx.x % COPIERS * RUN / LENGTH, at = threadIdx.x * RUN % LENGTH;
        // Keeps the compiler from holding the offsets of all rows in registers from block to block.
        asm volatile("" : "+r"(row_step), "+r"(first_row));
        int rows_left = at < length ? rows - first_row : 0;
        from += (u64)first_row * row_step + at;
        auto source = [&](int i) { return from + (u64)i * row_step; };
        auto target = [&](int i) {
            unsigned within = swizzled(first_row + i % 8, at / 4) + i / 8 * 8 * LINE_BYTES + at % 4 * 4;
            return shared_address(values) + (ALONG_K ? within : ((first_row + i) * PITCH + at) * 4);
        };
        // A chunk that the row ends in goes by words, as a copy of all 16 bytes would read past that end.
        if (RUN > 1 && at < length && length < at + RUN) {
#pragma unroll 1
            for (int i = 0; i < ROWS; i += AT_ONCE) {
#pragma unroll
                for (int j = 0; j < RUN; j++)
                    copy_or_clear<1>(target(i) + j * 4, source(i) + j, i < rows_left && at + j < length);
            }
            return;
        }
#pragma unroll
        for (int i = 0; i < ROWS; i += AT_ONCE) copy_or_clear<RUN>(target(i), source(i), i < rows_left);
    }

#if HOPPER
    __device__ static unsigned bulk_bytes(const Source& source) {
        return source.transport != BY_TENSOR_MAP ? 0 : (source.along_k ? LINES : PITCH) * LINE_BYTES;
    }

    __device__ void copy_in_bulk(const Source& source, const TensorMap& map, unsigned batch, unsigned first_line,
                                 unsigned first_k, Barrier& done) {
        if (source.transport != BY_TENSOR_MAP) return;
        if (source.batch_step == 0) batch = 0;
        bulk_copy(values, map,
                  source.along_k ? make_uint3(first_k, first_line, batch) : make_uint3(first_line, first_k, batch),
                  source.is_streamed, done);
    }
#endif
};

// The padding keeps the loads of fragments free of bank conflicts.
typedef Stage<TILE, TILE + 8> WideStage;
typedef Stage<WIDTH, WIDTH> NarrowStage;
