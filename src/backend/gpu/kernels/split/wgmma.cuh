// Hopper's matrix instruction, for a warpgroup's 64 lines of one operand by `WIDTH` lines of the other.
//
// Lane l of warp w holds in sums[i] row 16 w + l / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (l % 4) + i % 2.
// So does mma.sync, with an instruction for each four.

#pragma once

#include "common.cuh"

// The threads of the two warpgroups that multiply, and the sums of each thread.
constexpr int MULTIPLIERS = 256, SUMS = WIDTH / 2;

// Where sums[i] lies, from the thread's first entry.
__device__ int2 offset_of_sum(int i) { return make_int2(i / 2 % 2 * 8, i / 4 * 8 + i % 2); }

#if HOPPER

// Describes swizzled lines, in eights that are 1024 bytes apart. Adding 2 moves it 32 bytes along k.
__device__ u64 describe(const void* lines) {
    return (shared_address(lines) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define TIE_8(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define TIE_16(d, i) TIE_8(d, i), TIE_8(d, i + 8)
#define TIE_32(d, i) TIE_16(d, i), TIE_16(d, i + 16)
#define LIST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define LIST_16 LIST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LIST_32 LIST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LIST_64 LIST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                        ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#if WIDTH == 16
#define TIE(d) TIE_8(d, 0)
#define TF32_OPERANDS "m64n16k8.f32.tf32.tf32 {" LIST_8 "}, {%8, %9, %10, %11}, %12, %13"
#elif WIDTH == 32
#define TIE(d) TIE_16(d, 0)
#define TF32_OPERANDS "m64n32k8.f32.tf32.tf32 {" LIST_16 "}, {%16, %17, %18, %19}, %20, %21"
#elif WIDTH == 64
#define TIE(d) TIE_32(d, 0)
#define TF32_OPERANDS "m64n64k8.f32.tf32.tf32 {" LIST_32 "}, {%32, %33, %34, %35}, %36, %37"
#else
#define TIE(d) TIE_32(d, 0), TIE_32(d, 32)
#define TF32_OPERANDS "m64n128k8.f32.tf32.tf32 {" LIST_64 "}, {%64, %65, %66, %67}, %68, %69"

// Starts sums = a * b, or sums += a * b, over 16 entries of k.
template <bool ADD> __device__ void wgmma_f16(float (&sums)[SUMS], u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" LIST_64 "}, %64, %65, %66, 1, 1, 0, 0;"
                 : TIE(sums) : "l"(a), "l"(b), "n"((int)ADD));
}
#endif

// The same over 8 entries of k, with `a` in registers.
template <bool ADD> __device__ void wgmma_tf32(float (&sums)[SUMS], const unsigned (&a)[4], u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned." TF32_OPERANDS ", 1, 1;"
                 : TIE(sums) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)ADD));
}

// Keeps the compiler from moving uses of these registers across the instructions around it.
__device__ void pin(float (&sums)[SUMS]) { asm volatile("" : TIE(sums)::"memory"); }

__device__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all that is committed, but for the last `PENDING` groups.
template <int PENDING = 0> __device__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#endif
