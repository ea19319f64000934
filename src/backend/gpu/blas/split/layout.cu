// What the splitting pass and the product agree on. The files are compiled as one source, by NVRTC
// alone, so no header is included.
//
// A "line" is a row of A or a column of B. Each line is scaled by the power of two that brings its
// largest entry into [2^14, 2^15), and each entry is then stored as two f16: hi, and lo = entry - hi.
//
// The halves lie in the order in which the product reads them: by tile of 128 lines, then by block of
// 64 along k, then hi before lo. In such a piece each line has 128 bytes, whose 16-byte chunks are
// swizzled as wgmma wants them. The last tile has only as many lines as it needs, in eights.

typedef unsigned long long u64;

constexpr int TILE = 128;
constexpr int BLOCK = 64;
constexpr int LINE_BYTES = BLOCK * 2;

struct LineInfo {
    unsigned largest;  // The bits of the largest magnitude.
    unsigned inexact;  // How many entries are too small for hi + lo to hold in full.
};

struct Operand {
    const float* values;
    u64 line_step, k_step;  // One of them is 1.
    char* halves;
    LineInfo* info;
    u64 lines;
};

__device__ bool is_finite(LineInfo info) { return info.largest < 0x7f800000; }

// The line is multiplied by 2 to this power.
__device__ int shift_of(LineInfo info) {
    if (info.largest == 0 || !is_finite(info)) return 0;
    int exponent = info.largest >> 23 ? (int)(info.largest >> 23) - 127 : -118 - __clz(info.largest);
    return 14 - exponent;
}

// x * 2^power, for any power.
__device__ float times_power(float x, int power) {
    power = max(-252, min(252, power));
    int half = power >> 1;
    return x * __int_as_float((half + 127) << 23) * __int_as_float((power - half + 127) << 23);
}

__device__ int lines_in_tile(const Operand& operand, u64 tile) {
    return (int)min((u64)TILE, (operand.lines - tile * TILE + 7) & ~7ull);
}

// The hi piece of a tile's block. The lo piece follows it.
__device__ char* piece(const Operand& operand, u64 tile, u64 block, u64 blocks) {
    return operand.halves + (tile * TILE * blocks + block * lines_in_tile(operand, tile)) * 2 * LINE_BYTES;
}
