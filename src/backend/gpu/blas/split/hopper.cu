// The Hopper instructions that the product uses: barriers in shared memory, bulk copies and wgmma.

__device__ unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

struct Barrier {
    u64 state;

    __device__ void init(unsigned arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Arrives, and makes the phase also wait for `bytes` of bulk copies.
    __device__ void arrive_expecting(unsigned bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // Waits for the end of the phase of this parity. On a new barrier, parity 1 has ended.
    __device__ void wait(unsigned parity) {
        asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "@!done bra AGAIN; }" ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

__device__ void bulk_copy(void* to_shared, const void* from, unsigned bytes, Barrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to_shared)), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

// A barrier for the 128 threads of one warpgroup, which tells whether any of them voted yes.
__device__ bool group_sync(int group, bool vote = false) {
    unsigned any;
    asm volatile("{ .reg .pred vote, any; setp.ne.u32 vote, %2, 0; bar.red.or.pred any, %1, 128, vote;"
                 "selp.u32 %0, 1, 0, any; }" : "=r"(any) : "r"(group + 1), "r"((unsigned)vote) : "memory");
    return any;
}

// Describes lines of 128 bytes with the 128-byte swizzle, in eights that are 1024 bytes apart.
// Adding 2 moves it 16 entries along k.
__device__ u64 describe(const void* lines) {
    return (shared_address(lines) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define EIGHT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ALL(d) EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24), EIGHT(d, 32), EIGHT(d, 40), EIGHT(d, 48), EIGHT(d, 56)

// Naming the sums keeps the compiler from moving their uses across these two.
__device__ void wgmma_begin(float (&sums)[64]) { asm volatile("wgmma.fence.sync.aligned;" : ALL(sums)::"memory"); }

__device__ void wgmma_finish(float (&sums)[64]) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : ALL(sums)::"memory");
}

// Starts sums = a * b, or sums += a * b, for 64 lines of a, 128 lines of b and 16 entries of k.
// Lane l of warp w holds in sums[i] row 16 w + l / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (l % 4) + i % 2.
__device__ void wgmma(float (&sums)[64], u64 a, u64 b, bool add) {
    asm volatile("{ .reg .pred add; setp.ne.u32 add, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
                 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21,"
                 "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41,"
                 "%42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61,"
                 "%62, %63}, %64, %65, add, 1, 1, 0, 0; }"
                 : ALL(sums) : "l"(a), "l"(b), "r"((unsigned)add));
}
