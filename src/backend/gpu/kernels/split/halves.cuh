// What the packing pass and the packed product agree on.
//
// Each line is scaled by the power of two that brings its largest entry into [2^14, 2^15), and each
// entry is then stored as two f16: hi, and lo = (entry - hi) * 2^11.
//
// The halves lie in the order in which the product reads them: by tile of 128 lines, then by block of
// 64 along k, then hi before lo. The last tile has only as many lines as it needs, in eights.

#pragma once

#include "common.cuh"
#include "survey.cuh"

constexpr int BLOCK = LINE_BYTES / 2;
constexpr float LO_SCALE = 0x1p11f;

// Below this, after scaling, an entry is "inexact": its halves may be off by up to 2^-36.
constexpr float FULLY_HELD = 0x1p-13f;

// A panel has less than 2^15 entries of k, so each count fits its bits.
struct LineInfo {
    static constexpr unsigned PEAK = 1 << 16, TRAITS = 1 << 29;
    unsigned largest;  // The bits of the largest magnitude.
    // How many entries are inexact, plus `PEAK` for each chunk with an entry of 2^9 or more after scaling,
    // plus `TRAITS` times the traits of the line's group.
    unsigned tally;

    __device__ unsigned inexact() const { return tally % PEAK; }
    __device__ unsigned peaks() const { return tally % TRAITS / PEAK; }
    __device__ unsigned traits() const { return tally / TRAITS | (inexact() > 0 ? HAS_LOW_PARTS : 0); }
};

struct Packed : Operand {
    char* halves;
    LineInfo* info;
};

__device__ bool is_finite(LineInfo info) { return info.largest < 0x7f800000; }

// The shifts fit a byte. A line that would need more has only subnormals, which this brings above `FULLY_HELD`.
constexpr int LEAST_SHIFT = 14 - 127, MOST_SHIFT = LEAST_SHIFT + 255;

// The line is multiplied by 2 to this power.
__device__ int shift_of(LineInfo info) {
    if (info.largest == 0 || !is_finite(info)) return 0;
    return info.largest >> 23 ? 14 + 127 - (int)(info.largest >> 23) : MOST_SHIFT - (info.largest >> 22);
}

// Two factors of about the same size, whose product is 2 to this power.
__device__ float2 factors_of(int power) {
    int half = power >> 1;
    return make_float2(__int_as_float((half + 127) << 23), __int_as_float((power - half + 127) << 23));
}

__device__ int lines_in_tile(const Packed& operand, u64 tile) {
    return (int)min((u64)TILE, (operand.lines - tile * TILE + 7) & ~7ull);
}

// The hi piece of a tile's block. The lo piece follows it.
__device__ char* piece(const Packed& operand, u64 tile, u64 block, u64 blocks) {
    return operand.halves + (tile * TILE * blocks + block * lines_in_tile(operand, tile)) * 2 * LINE_BYTES;
}
