// How the packed product adds up the slices of a tile: the thread block that finishes last does, in the order of k.
// So none waits for another.

#pragma once

#include "barrier.cuh"
#include "drain.cuh"
#include "trust.cuh"

// For the storers. Leaves this slice in `all`, and tells whether it was the last, and `own` now has the whole tile.
__device__ bool join_slices(Sums& own, Sums* all, unsigned slice, unsigned slices, unsigned& slices_done) {
    constexpr int FOURS = TILE * TILE / 4, AT_ONCE = 4;
    unsigned thread = threadIdx.x % STORERS;
#pragma unroll 8
    for (int at = thread; at < sizeof(Sums) / 16; at += STORERS) ((uint4*)&all[slice])[at] = ((uint4*)&own)[at];
    __threadfence();
    meet_at_barrier<STORERS>(1);
    if (!vote_at_barrier<STORERS>(1, thread == 0 && atomicAdd(&slices_done, 1) == slices - 1)) return false;
    __threadfence();

#pragma unroll 1
    for (int first = thread; first < FOURS; first += AT_ONCE * STORERS) {
        float4 sums[AT_ONCE] = {};
#pragma unroll 1
        for (unsigned pair = 0; pair < slices; pair += 2) {
            float4 terms[2 * AT_ONCE] = {};
#pragma unroll
            for (int i = 0; i < 2 * AT_ONCE; i++) {
                if (pair + i / AT_ONCE < slices)
                    terms[i] = __ldcg((const float4*)all[pair + i / AT_ONCE].sums + first + i % AT_ONCE * STORERS);
            }
#pragma unroll
            for (int i = 0; i < 2 * AT_ONCE; i++) {
                float4& sum = sums[i % AT_ONCE];
                sum = {sum.x + terms[i].x, sum.y + terms[i].y, sum.z + terms[i].z, sum.w + terms[i].w};
            }
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) ((float4*)own.sums)[first + i * STORERS] = sums[i];
    }
    // A sum that was large in any slice is trusted.
    for (int at = thread; at < MULTIPLIERS; at += STORERS) {
        u64 bits = own.doubtful[at];
        for (unsigned other = 0; other < slices && bits != 0; other++) bits &= __ldcg(&all[other].doubtful[at]);
        own.doubtful[at] = bits;
    }
    meet_at_barrier<STORERS>(1);
    return true;
}
