// Which tiles of the packed product can be trusted, and how their sums are scaled back.

#pragma once

#include "common.cuh"
#include "halves.cuh"
#include "wgmma.cuh"

// An inexact entry adds an error of at most 2^-36 times 2^15 from the other operand, and half as much
// through the dropped lo·lo. Where the entry of |A|·|B| is 2^23 times larger than all such errors, they
// matter no more than one rounding.
constexpr float TRUSTED_PER_INEXACT = 8.0f;
// The bits of 2^37. The product of two such entries is about as much as the fused product can sum in TF32.
constexpr unsigned LARGE = (127 + 37) << 23;

__device__ LineInfo info_of(const Packed& operand, u64 line) {
    return line < operand.lines ? operand.info[line] : LineInfo{};
}

// An entry of |A|·|B| is trusted from the sum of this for its row and its column. A line of zeros cancels
// any finite amount.
__device__ float trusted_from(LineInfo info) {
    if (info.largest == 0) return -0x1p127f / 2;
    return is_finite(info) ? info.inexact() * TRUSTED_PER_INEXACT : __int_as_float(0x7f800000);
}

// Whether a tile is so likely to be doubted that it is better left to the fused product at once: much of the
// operands is inexact, and their lines have so few peaks that those of a row and a column hardly ever meet.
// A warp looks at every fourth line. With a short k the look would cost more than it can save.
__device__ bool is_hopeless(const Packed& a, const Packed& b, uint2 tile, unsigned blocks) {
    if (blocks < 8) return false;
    unsigned within = threadIdx.x % 32 * 4, k = blocks * BLOCK;
    LineInfo row = info_of(a, tile.x * TILE + within), column = info_of(b, tile.y * TILE + within);
    if (__reduce_add_sync(~0u, row.inexact() + column.inexact()) < 32 * k / 2) return false;
    auto mean_peaks = [](LineInfo info) {
        return __fdividef(__reduce_add_sync(~0u, info.peaks()), __reduce_add_sync(~0u, (unsigned)(info.peaks() > 0)));
    };
    return mean_peaks(row) * mean_peaks(column) < k / 16;
}

// A bit for each of a multiplier's sums that may be too small to trust. The magnitude of a sum over part of k
// is a lower bound of |A|·|B| too, and it is hardly ever small by chance at every look.
struct Doubtful {
    u64 bits = ~0ull;

    __device__ void look(const float (&sums)[SUMS], unsigned blocks) {
        if (!__any_sync(~0u, bits != 0)) return;
        float always_trusted = 2.0f * BLOCK * TRUSTED_PER_INEXACT * blocks;
        // Nearly always all sums are large, which their least shows in half the time. A NaN is the least.
        float least[4] = {always_trusted, always_trusted, always_trusted, always_trusted};
#pragma unroll
        for (int i = 0; i < SUMS; i++) asm("min.NaN.f32 %0, %0, %1;" : "+f"(least[i % 4]) : "f"(fabsf(sums[i])));
        bool are_large = true;
#pragma unroll
        for (float each : least) are_large &= each == always_trusted;
        if (are_large) bits = 0;
        if (!__any_sync(~0u, bits != 0)) return;
#pragma unroll
        for (int i = 0; i < SUMS; i++) {
            if (fabsf(sums[i]) >= always_trusted) bits &= ~(1ull << i);
        }
    }
};

// What the multipliers hand to the storers.
struct alignas(16) Sums {
    // The chunks of a row are swizzled, which keeps the multipliers' stores free of bank conflicts.
    float sums[TILE][TILE];
    u64 doubtful[MULTIPLIERS];

    __device__ float& at(int row, int column) { return sums[row][column ^ (row & 3) * 8]; }
    __device__ const float& at(int row, int column) const { return sums[row][column ^ (row & 3) * 8]; }
};

// Up to this, a sum times a line's factor is exact, and so is that factor times an alpha as moderate.
constexpr int MODERATE_SHIFT = 60;

struct ScaledTile {
    const Sums& sums;
    const unsigned char *row_shifts, *column_shifts;  // Above `LEAST_SHIFT`.
    bool is_moderate;                                 // Whether all are within `MODERATE_SHIFT`.

    __device__ static int columns() { return TILE; }
    __device__ static int row_of(unsigned entry) { return entry / TILE; }
    __device__ const float& at(int row, int column) const { return sums.at(row, column); }

    __device__ float2 scale_of_row(int row) const { return factors_of(-LEAST_SHIFT - row_shifts[row]); }
    __device__ float2 scale_of_column(int column) const { return factors_of(-LEAST_SHIFT - column_shifts[column]); }

    __device__ static float factor_of(int shift) { return __int_as_float(127 - LEAST_SHIFT - shift << 23); }
    __device__ float factor_of_row(int row) const { return factor_of(row_shifts[row]); }
    __device__ float factor_of_column(int column) const { return factor_of(column_shifts[column]); }

    // The factors of a row and a column vanish together only where the product does.
    __device__ static float scaled(float sum, float2 of_row, float2 of_column) {
        return sum * (of_row.x * of_column.x) * (of_row.y * of_column.y);
    }
};
