// Finds the operands whose product is exact in f32, and that two parts of 11 bits would round.
//
// A selection, such as the identity, passes entries of 24 bits through, and the parts hold 23. Integers lose
// lo·lo, and a rounded hi can carry their sum beyond 2^24. Both are computed in f64.

#pragma once

// What a group of lines is like, as a set of these.
enum Trait : unsigned {
    SELECTS = 1,        // It has only zeros and powers of two, and of those at least one and at most one to a line.
    HAS_FRACTIONS = 2,  // An entry is not an integer.
    HAS_LOW_PARTS = 4,  // An entry has more than 11 bits.
};

__device__ bool parts_would_round(unsigned a_traits, unsigned b_traits) {
    unsigned either = a_traits | b_traits;
    if (a_traits & SELECTS) return b_traits & HAS_LOW_PARTS;
    if (b_traits & SELECTS) return a_traits & HAS_LOW_PARTS;
    return (either & HAS_LOW_PARTS) && !(either & HAS_FRACTIONS);
}

// What has been seen of some lines' entries.
struct Survey {
    static constexpr unsigned LOW_BITS = (1 << 13) - 1, MANTISSA = (1 << 23) - 1, FRACTION = 1 << 23;
    unsigned seen;      // The bits of the mantissas, and `FRACTION`.
    unsigned nonzeros;  // It is counted only as long as it matters.

    __device__ bool has_fractions() const { return seen & FRACTION; }
    __device__ bool has_low_parts() const { return seen & LOW_BITS; }
    __device__ bool may_select(unsigned lines) const { return !(seen & MANTISSA) && nonzeros <= lines; }

    template <int N> __device__ void look(const float (&entries)[N]) {
        unsigned bits = 0;
#pragma unroll
        for (int i = 0; i < N; i++) bits |= __float_as_uint(entries[i]);
        seen |= bits & MANTISSA;
        if (seen > FRACTION) return;
        bool is_whole = true;
#pragma unroll
        for (int i = 0; i < N; i++) {
            nonzeros += entries[i] != 0.0f;
            is_whole &= entries[i] == truncf(entries[i]);
        }
        if (!is_whole) seen |= FRACTION;
    }

    __device__ Survey of_warp() const { return {__reduce_or_sync(~0u, seen), __reduce_add_sync(~0u, nonzeros)}; }

    __device__ unsigned traits(unsigned lines) const {
        return (may_select(lines) && nonzeros > 0 ? SELECTS : 0) | (has_fractions() ? HAS_FRACTIONS : 0) |
               (has_low_parts() ? HAS_LOW_PARTS : 0);
    }
};
