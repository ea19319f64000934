// What every kernel of a split product uses.
//
// A "line" is a row of A or a column of B. A "block" is a run of entries along k.

#pragma once

// The library defines these. The values here are for a compile of this file alone.
#ifndef HOPPER
#define HOPPER 1
#define REDO 0
#define WIDTH 128
#define STAGES 4
#define SHARED_BYTES (1 << 20)
#endif

typedef unsigned long long u64;

constexpr int TILE = 128;
// Both kinds of product lay their parts out in lines of this many bytes, whose 16-byte chunks are
// swizzled as wgmma wants them.
constexpr int LINE_BYTES = 128;

struct Operand {
    const float* values;
    u64 line_step, k_step;  // One of them is 1.
    u64 batch_step;
    u64 lines;
};

// A tile of C that the packed product leaves to the fused one.
struct Doubt {
    unsigned row;
    unsigned column : 31, needs_f64 : 1;
};

// What the thread blocks of the packed product count and list together.
struct Doubts {
    static constexpr int MOST_SLICED = 256;
    u64 count;
    u64 tiles_started;                  // Other than the first of each thread block.
    unsigned slices_done[MOST_SLICED];  // Of each tile whose k is divided.
    Doubt list[1];
};

// Tiles are taken in bands of rows, so that those in progress share lines in the cache.
struct Tiles {
    static constexpr unsigned BAND = 12;
    unsigned rows, columns;

    __device__ unsigned count() const { return rows * columns; }

    __device__ uint2 at(unsigned index) const {
        unsigned first_row = index / columns / BAND * BAND, height = min(BAND, rows - first_row);
        unsigned within = index - first_row * columns;
        return make_uint2(first_row + within % height, within / height);
    }
};

__device__ unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Tells the compiler that a value is the same in all lanes. A loop whose end depends on any other value
// keeps its addresses out of the uniform registers, which makes a sweep a quarter slower.
__device__ unsigned uniform(unsigned value) { return __shfl_sync(~0u, value, 0); }

// The swizzle repeats every 1024 bytes of the address.
template <typename T, int BYTES = SHARED_BYTES> __device__ T& shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    static_assert(sizeof(T) <= BYTES, "the launch gives too little shared memory");
    return *(T*)memory;
}

__device__ unsigned swizzled(unsigned line, unsigned chunk) { return line * LINE_BYTES + (chunk ^ line % 8) * 16; }

// A kernel may start before the one ahead of it in the stream has ended, and must call this before it
// touches global memory.
__device__ void wait_for_earlier_kernels() {
#if HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ void let_next_kernel_start() {
#if HOPPER
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same place in the shared memory of another thread block of the cluster.
template <typename T> __device__ const T& of_rank(const T& own, unsigned rank) {
    const T* pointer = &own;
#if HOPPER
    asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
#endif
    return *pointer;
}
