// The fused product's two ways to multiply a block. Each turns an entry into two words, and multiplies
// a warp's 16 wide lines, in registers, by all narrow lines, in shared memory.

#pragma once

#include "common.cuh"
#include "stage.cuh"
#include "wgmma.cuh"

struct Fragments {
    unsigned hi[4][4], lo[4][4];
};

struct Parts {
    char hi[WIDTH * LINE_BYTES], lo[WIDTH * LINE_BYTES];

    // Eight lines as the right operand of the two matrix instructions of one half of the block.
    __device__ void fragments(int eight, int half, unsigned (&hi_words)[4], unsigned (&lo_words)[4]) const {
        unsigned lane = threadIdx.x % 32, first = shared_address(this) + swizzled(lane % 8, half * 4 + lane / 8);
        load_matrices(hi_words, first + eight * 8 * LINE_BYTES);
        load_matrices(lo_words, first + (WIDTH + eight * 8) * LINE_BYTES);
    }
};

// lo·hi + hi·lo + hi·hi in TF32, which has the exponents of f32.
//
// Entries are multiplied by 2^24, so that neither part is ever subnormal, and what underflows in a sum
// is far below the least f32. The only thing that can go wrong is overflow, and that shows in the sums.
struct ThreeTf32 {
    typedef float Sum;
    static constexpr bool CAN_FAIL = true;
    static constexpr float SCALE = 0x1p24f, UNSCALE = 0x1p-48f;
    float sums[SUMS] = {}, partial[SUMS] = {};

    // Rounding 8193 x drops the last 13 bits of x, which leaves the 11 that TF32 has.
    __device__ static void split(float x, unsigned& hi, unsigned& lo) {
        float high = fmaf(x, -8192 * SCALE, __fmul_rn(x, 8193 * SCALE));
        hi = __float_as_uint(high);
        lo = __float_as_uint(fmaf(x, SCALE, -high));
    }

    __device__ static Fragments prepare(const unsigned (&entries)[4][4]) {
        Fragments parts;
#pragma unroll
        for (int i = 0; i < 16; i++)
            split(__uint_as_float(entries[i / 4][i % 4]), parts.hi[i / 4][i % 4], parts.lo[i / 4][i % 4]);
        return parts;
    }

    // Tensor cores truncate as they add. So the small terms go first, and ordinary f32 adds the blocks up.
#if HOPPER
    __device__ void start(Fragments& a, const Parts& b) {
        u64 hi = describe(b.hi), lo = describe(b.lo);
#pragma unroll
        for (int i = 0; i < 16; i++) asm volatile("" : "+r"(a.hi[i / 4][i % 4]), "+r"(a.lo[i / 4][i % 4]));
        pin(partial);
        wgmma_begin();
        wgmma_tf32<false>(partial, a.lo[0], hi);
#pragma unroll
        for (int step = 1; step < 4; step++) wgmma_tf32<true>(partial, a.lo[step], hi + 2 * step);
#pragma unroll
        for (int step = 0; step < 4; step++) wgmma_tf32<true>(partial, a.hi[step], lo + 2 * step);
#pragma unroll
        for (int step = 0; step < 4; step++) wgmma_tf32<true>(partial, a.hi[step], hi + 2 * step);
        wgmma_commit();
    }

    __device__ void finish() {
        wgmma_wait();
        pin(partial);
    }
#else
    __device__ static void mma(float* d, const unsigned (&a)[4], const unsigned* b) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, "
            "%2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }

    __device__ void finish() {}

    __device__ void start(Fragments& a, const Parts& b) {
#pragma unroll
        for (int eight = 0; eight < WIDTH / 8; eight++) {
            unsigned hi[2][4], lo[2][4];
            b.fragments(eight, 0, hi[0], lo[0]);
            b.fragments(eight, 1, hi[1], lo[1]);
            float* d = &partial[eight * 4];
            d[0] = d[1] = d[2] = d[3] = 0.0f;
#pragma unroll
            for (int step = 0; step < 4; step++) {
                mma(d, a.lo[step], &hi[step / 2][step % 2 * 2]);
                mma(d, a.hi[step], &lo[step / 2][step % 2 * 2]);
            }
#pragma unroll
            for (int step = 0; step < 4; step++) mma(d, a.hi[step], &hi[step / 2][step % 2 * 2]);
        }
    }
#endif

    __device__ void add() {
#pragma unroll
        for (int i = 0; i < SUMS; i++) sums[i] += partial[i];
    }

    // Whether a sum is NaN, or so large that adding a cluster's up could overflow.
    __device__ bool has_failed() const {
        bool is_fine = true;
#pragma unroll
        for (int i = 0; i < SUMS; i++) is_fine &= fabsf(sums[i]) < 0x1p123f;
        return !is_fine;
    }

    // Whether the last block's sums hold an infinity or a NaN, which no later block can undo.
    __device__ bool has_block_failed() const {
        float zero = 0;
#pragma unroll
        for (int i = 0; i < SUMS; i++) zero = fmaf(partial[i], 0.0f, zero);
        return zero != 0;
    }
};

// Products and sums in f64, which the tensor cores of these GPUs do as fast as the other cores do f32.
// It is right for any input.
struct Float64 {
    typedef double Sum;
    static constexpr bool CAN_FAIL = false;
    static constexpr double UNSCALE = 1.0;
    double sums[SUMS] = {};

    __device__ static void split(float x, unsigned& hi, unsigned& lo) {
        hi = __double2hiint(x), lo = __double2loint(x);
    }

    __device__ static void mma(double* d, const double (&a)[4], const double (&b)[2]) {
#if HOPPER
        asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, "
            "%2, %3};"
            : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
            : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
#pragma unroll
        for (int i = 0; i < 4; i++) {
            asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1])
                : "d"(a[i]), "d"(b[i / 2]));
        }
#endif
    }

    // The wide entries become f64 only as they are needed, since the sums take most registers.
    __device__ static Fragments prepare(const unsigned (&entries)[4][4]) {
        Fragments unchanged;
#pragma unroll
        for (int i = 0; i < 16; i++) unchanged.hi[i / 4][i % 4] = entries[i / 4][i % 4];
        return unchanged;
    }

    __device__ void start(Fragments& a, const Parts& b) {
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            double left[2][4];
#pragma unroll
            for (int i = 0; i < 8; i++)
                left[i / 4][i % 4] = __uint_as_float(half ? a.hi[2 + i / 4][i % 4] : a.hi[i / 4][i % 4]);
#pragma unroll
            for (int eight = 0; eight < WIDTH / 8; eight++) {
                unsigned hi[4], lo[4];
                b.fragments(eight, half, hi, lo);
                auto right = [&](int at) { return __hiloint2double(hi[at], lo[at]); };
#pragma unroll
                for (int j = 0; j < 2; j++) mma(&sums[eight * 4], left[j], {right(2 * j), right(2 * j + 1)});
            }
        }
    }

    __device__ void finish() {}
    __device__ void add() {}
    __device__ bool has_failed() const { return false; }
    __device__ bool has_block_failed() const { return false; }
};
