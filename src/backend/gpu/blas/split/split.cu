// The splitting pass: `measure` finds each line's largest entry, and `split` writes the halves.
// Each thread block takes a patch of 64 lines by one block of k, of either operand.

constexpr int PATCH = 64;
constexpr int PASS_THREADS = 256;

// Below this, after scaling, lo is a subnormal and hi + lo may be off by up to 2^-25.
constexpr float FULLY_HELD = 0.25f;

struct Patch {
    const Operand* operand;
    u64 first_line, block;
};

// Patches that follow each other are neighbours in memory.
__device__ Patch find_patch(const Operand& a, const Operand& b, u64 blocks, u64 index) {
    u64 patches_of_a = (a.lines + PATCH - 1) / PATCH * blocks;
    const Operand* operand = index < patches_of_a ? &a : &b;
    unsigned at = index < patches_of_a ? index : index - patches_of_a;
    unsigned groups = (operand->lines + PATCH - 1) / PATCH;
    if (operand->k_step == 1) return {operand, (u64)(at / (unsigned)blocks) * PATCH, at % (unsigned)blocks};
    return {operand, (u64)(at % groups) * PATCH, at / groups};
}

// Loads the patch along the direction in which it is contiguous, padded with zeros, and calls
// `visit(line, chunk, entries)` for each 8 entries of a line. Eight neighbouring lanes share a line.
template <typename Visit> __device__ void for_each_chunk(Patch patch, u64 k, Visit visit) {
    __shared__ float staged[PATCH][BLOCK + 1];
    const Operand& operand = *patch.operand;
    constexpr int STEP = PASS_THREADS / PATCH, LOADS = PATCH / STEP;
    bool along_k = operand.k_step == 1;
    int lines = min((u64)PATCH, operand.lines - patch.first_line), depth = min((u64)BLOCK, k - patch.block * BLOCK);
    int inner = threadIdx.x % PATCH, outer = threadIdx.x / PATCH;
    int outers = inner < (along_k ? depth : lines) ? (along_k ? lines : depth) : 0;
    u64 outer_step = along_k ? operand.line_step : operand.k_step;
    const float* from = operand.values + patch.first_line * operand.line_step + patch.block * BLOCK * operand.k_step +
                        outer * outer_step + inner;
    float loaded[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) loaded[i] = outer + i * STEP < outers ? __ldg(from + i * STEP * outer_step) : 0.0f;
    float* to = along_k ? &staged[outer][inner] : &staged[inner][outer];
#pragma unroll
    for (int i = 0; i < LOADS; i++) to[i * STEP * (along_k ? BLOCK + 1 : 1)] = loaded[i];
    __syncthreads();
#pragma unroll
    for (int line = threadIdx.x / 8, round = 0; round < 2; round++, line += PASS_THREADS / 8) {
        visit(patch.first_line + line, threadIdx.x % 8, &staged[line][threadIdx.x % 8 * 8]);
    }
}

extern "C" __global__ void __launch_bounds__(PASS_THREADS)
measure(const __grid_constant__ Operand a, const __grid_constant__ Operand b, u64 k) {
    Patch patch = find_patch(a, b, (k + BLOCK - 1) / BLOCK, blockIdx.x);
    for_each_chunk(patch, k, [&](u64 line, int chunk, const float* entries) {
        // As integers, magnitudes keep their order, with infinities and NaNs on top.
        unsigned largest = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) largest = max(largest, __float_as_uint(entries[i]) & 0x7fffffff);
#pragma unroll
        for (int lanes = 1; lanes < 8; lanes *= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, lanes));
        if (chunk == 0 && largest) atomicMax(&patch.operand->info[line].largest, largest);
    });
}

// Rounds two values to f16, packs them, and leaves in them what the rounding lost.
__device__ unsigned take_halves(float& first, float& second) {
    unsigned packed;
    float low, high;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(second), "f"(first));
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high) : "r"(packed));
    first -= low;
    second -= high;
    return packed;
}

extern "C" __global__ void __launch_bounds__(PASS_THREADS)
split(const __grid_constant__ Operand a, const __grid_constant__ Operand b, u64 k) {
    u64 blocks = (k + BLOCK - 1) / BLOCK;
    // Backwards, to start with what `measure` has left in the cache.
    Patch patch = find_patch(a, b, blocks, gridDim.x - 1 - blockIdx.x);
    const Operand& operand = *patch.operand;
    u64 tile = patch.first_line / TILE;
    int lines = lines_in_tile(operand, tile);
    char* hi_piece = piece(operand, tile, patch.block, blocks);
    for_each_chunk(patch, k, [&](u64 line, int chunk, const float* entries) {
        int row = line % TILE;
        if (row >= lines) return;
        LineInfo info = {operand.info[line].largest, 0};
        int shift = shift_of(info);
        float scaled[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            // A line with an infinity or a NaN becomes zeros, and the product redoes its entries.
            scaled[i] = is_finite(info) ? times_power(entries[i], shift) : 0.0f;
            info.inexact += entries[i] != 0.0f && fabsf(scaled[i]) < FULLY_HELD;
        }
        if (info.inexact) atomicAdd(&operand.info[line].inexact, info.inexact);
        char* to = hi_piece + row * LINE_BYTES + (chunk ^ row % 8) * 16;
#pragma unroll
        for (int half = 0; half < 2; half++, to += lines * LINE_BYTES) {
            *(uint4*)to = make_uint4(take_halves(scaled[0], scaled[1]), take_halves(scaled[2], scaled[3]),
                                     take_halves(scaled[4], scaled[5]), take_halves(scaled[6], scaled[7]));
        }
    });
}
