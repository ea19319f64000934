// Barriers in shared memory, and the copies that complete on them.

#pragma once

#include "common.cuh"

struct Barrier {
    u64 state;

    __device__ void init(unsigned arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    // Arrives once this thread's `cp.async` copies so far are done.
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Waits for the end of the phase of this parity. On a new barrier, parity 1 has ended.
    __device__ void wait(unsigned parity) {
        asm volatile("{ .reg .pred done; AGAIN:"
#if HOPPER
                     "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
#else
                     "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;"
#endif
                     "@!done bra AGAIN; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }

    __device__ void arrive() {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this))
                     : "memory");
    }

    // One arrival for the whole warp. racecheck does not take it to order the other lanes' loads and stores.
    __device__ void arrive_as_warp() {
        __syncwarp();
        if (threadIdx.x % 32 == 0) arrive();
    }

#if HOPPER
    // Arrives, and makes the phase also wait for `bytes` of bulk copies.
    __device__ void arrive_expecting(unsigned bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
#endif
};

// A place in a ring of stages, each with a barrier.
template <int LENGTH> struct Ring {
    int stage = 0;
    unsigned parity = 0;

    __device__ void advance() {
        if (++stage == LENGTH) stage = 0, parity ^= 1;
    }

    __device__ Ring behind(int stages) const {
        return stage >= stages ? Ring{stage - stages, parity} : Ring{stage - stages + LENGTH, parity ^ 1};
    }
};

// Orders this thread's writes to shared memory before the bulk copies and wgmma that follow a barrier.
__device__ void fence_async() {
#if HOPPER
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

template <int RUN> __device__ void copy_or_clear(unsigned to, const float* from, bool is_inside) {
    if (RUN == 4) {
        asm volatile(
            "{ .reg .pred clear; setp.eq.u32 clear, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, clear; }" ::"r"(
                to),
            "l"(from), "r"((unsigned)is_inside)
            : "memory");
    } else {
        asm volatile(
            "{ .reg .pred clear; setp.eq.u32 clear, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, clear; }" ::"r"(to),
            "l"(from), "r"((unsigned)is_inside)
            : "memory");
    }
}

// The driver's description of a matrix, for Hopper's copy engine.
struct alignas(64) TensorMap {
    u64 opaque[16];

    __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

#if HOPPER
__device__ void bulk_copy(void* to_shared, const void* from, unsigned bytes, Barrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(to_shared)),
                 "l"(from), "r"(bytes), "r"(shared_address(&done))
                 : "memory");
}

// Writes 16 bytes to the same place in another thread block of the cluster, and completes on its barrier.
__device__ void send(const void* place, uint4 words, Barrier& done, unsigned rank) {
    asm volatile("{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [done]; }" ::"r"(
                     shared_address(place)),
                 "r"(shared_address(&done)), "r"(rank), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
}

#define COPY_BOX(hint, policy)                                                                                      \
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"                          \
                 "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" hint                 \
                 " [%0], [%1, {%2, %3, %4}], [%5]" policy "; }" ::"r"(shared_address(to_shared)),                   \
                 "l"(&from), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&done))                            \
                 : "memory")

// What `is_streamed` is the first to leave the cache.
__device__ void bulk_copy(void* to_shared, const TensorMap& from, uint3 at, bool is_streamed, Barrier& done) {
    if (is_streamed) COPY_BOX(".L2::cache_hint", ", policy");
    if (!is_streamed) COPY_BOX("", "");
}
#endif

// A barrier for `THREADS` threads, whose warps may reach it at different places.
template <int THREADS> __device__ void meet_at_barrier(int barrier) {
    asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// The same, and tells whether any voted yes. (NVRTC 12.1 can crash where the answer is not used.)
template <int THREADS> __device__ bool vote_at_barrier(int barrier, bool vote) {
    unsigned any;
    asm volatile("{ .reg .pred vote, any; setp.ne.u32 vote, %2, 0; barrier.red.or.pred any, %1, %3, vote;"
                 "selp.u32 %0, 1, 0, any; }"
                 : "=r"(any)
                 : "r"(barrier), "r"((unsigned)vote), "n"(THREADS)
                 : "memory");
    return any;
}
