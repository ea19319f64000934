// C from the halves, as lo·hi + hi·lo + hi·hi on the tensor cores.
//
// Each thread block stays on its multiprocessor and takes tiles of 128 by 128 in turn. One thread
// feeds a ring of stages by bulk copies, and two warpgroups each multiply 64 rows. Tensor cores
// truncate as they add, so they sum only one block of k, and ordinary f32 adds the blocks up.

constexpr int STAGES = 3;
constexpr int PRODUCT_THREADS = 384;
// Tiles are taken in bands of this many rows, so that those in progress share lines in the cache.
constexpr int BAND = 12;
// A warp redoes this many entries one by one. With more, its warpgroup redoes all that it has.
constexpr int FEW_ENTRIES = 32;

// An inexact entry is off by at most 2^-25, times at most 2^15 from the other operand. Where the
// entry of |A|·|B| is 2^23 times larger than all such errors, they matter no more than one rounding.
constexpr float TRUSTED_PER_INEXACT = 8192.0f;

struct Line {
    int shift;
    float trusted_from;
};

struct Shared {
    // hi and lo of A, then of B.
    char stages[STAGES][4][TILE * LINE_BYTES];
    RedoSpace redo[2];
    Line columns[2][TILE];
    Barrier full[STAGES], empty[STAGES];
};

struct Ring {
    int stage = 0;
    unsigned parity = 0;

    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

struct Tiles {
    unsigned rows, columns;

    __device__ uint2 at(unsigned index) const {
        unsigned first_row = index / columns / BAND * BAND, height = min(BAND, rows - first_row);
        unsigned within = index - first_row * columns;
        return make_uint2(first_row + within % height, within / height);
    }
};

__device__ Line line_of(const Operand& operand, u64 line) {
    if (line >= operand.lines) return {0, 0.0f};
    LineInfo info = operand.info[line];
    return {shift_of(info), is_finite(info) ? info.inexact * TRUSTED_PER_INEXACT : __int_as_float(0x7f800000)};
}

__device__ void feed(Shared& shared, const Operand& a, const Operand& b, Tiles tiles, unsigned blocks) {
    Ring ring;
    for (unsigned index = blockIdx.x; index < tiles.rows * tiles.columns; index += gridDim.x) {
        uint2 tile = tiles.at(index);
        unsigned a_bytes = lines_in_tile(a, tile.x) * LINE_BYTES, b_bytes = lines_in_tile(b, tile.y) * LINE_BYTES;
        const char *from_a = piece(a, tile.x, 0, blocks), *from_b = piece(b, tile.y, 0, blocks);
        for (unsigned block = 0; block < blocks; block++, ring.advance()) {
            Barrier& full = shared.full[ring.stage];
            shared.empty[ring.stage].wait(ring.parity ^ 1);
            full.arrive_expecting(2 * (a_bytes + b_bytes));
            // Lines that a last tile lacks keep old values, which reach only entries outside C.
            for (int half = 0; half < 2; half++, from_a += a_bytes, from_b += b_bytes) {
                bulk_copy(shared.stages[ring.stage][half], from_a, a_bytes, full);
                bulk_copy(shared.stages[ring.stage][2 + half], from_b, b_bytes, full);
            }
        }
    }
}

// Leaves the last block's share of `sums` in `partial`.
__device__ void multiply(Shared& shared, Ring& ring, unsigned blocks, int group, float (&sums)[64],
                         float (&partial)[64]) {
#pragma unroll
    for (int i = 0; i < 64; i++) sums[i] = partial[i] = 0.0f;
    for (unsigned block = 0; block < blocks; block++, ring.advance()) {
        constexpr u64 NEXT_PIECE = TILE * LINE_BYTES >> 4;
        u64 a_hi = describe(shared.stages[ring.stage][0] + group * 64 * LINE_BYTES), a_lo = a_hi + NEXT_PIECE;
        u64 b_hi = describe(shared.stages[ring.stage][2]), b_lo = b_hi + NEXT_PIECE;
        shared.full[ring.stage].wait(ring.parity);
        wgmma_begin(partial);
        // The small terms first, while truncation costs them nothing.
#pragma unroll
        for (int step = 0; step < 8; step += 2) {
            wgmma(partial, a_lo + step, b_hi + step, step > 0);
            wgmma(partial, a_hi + step, b_lo + step, true);
        }
#pragma unroll
        for (int step = 0; step < 8; step += 2) wgmma(partial, a_hi + step, b_hi + step, true);
        wgmma_finish(partial);
        if (threadIdx.x % 32 == 0) shared.empty[ring.stage].arrive();
#pragma unroll
        for (int i = 0; i < 64; i++) sums[i] += partial[i];
    }
}

__device__ void compute(Shared& shared, const Operand& a, const Operand& b, const Result& c, u64 k, Tiles tiles,
                        unsigned blocks, int group) {
    Ring ring;
    int thread = threadIdx.x % 128, lane = thread % 32;
    // Where sums[i] lies, from the thread's first entry.
    auto offset = [](int i) { return make_int2(i / 2 % 2 * 8, i / 4 * 8 + i % 2); };
    for (unsigned index = blockIdx.x; index < tiles.rows * tiles.columns; index += gridDim.x) {
        uint2 tile = tiles.at(index);
        u64 first_row = (u64)tile.x * TILE + group * 64, first_column = (u64)tile.y * TILE;
        u64 row = first_row + thread / 32 * 16 + lane / 4, column = first_column + lane % 4 * 2;
        Line rows[2] = {line_of(a, row), line_of(a, row + 8)}, own_column = line_of(b, first_column + thread);
        float sums[64], last[64];
        multiply(shared, ring, blocks, group, sums, last);

        shared.columns[group][thread] = own_column;
        group_sync(group);
        u64 wanted = inside(a, b, row, column, offset), doubtful = 0;
#pragma unroll
        for (int i = 0; i < 64; i++) {
            Line of_row = rows[i / 2 % 2], of_column = shared.columns[group][lane % 4 * 2 + offset(i).y];
            // At most the entry of |A|·|B|. Unlike the sum alone, it is hardly ever small by chance.
            float magnitude = fabsf(sums[i] - last[i]) + fabsf(last[i]);
            doubtful |= (u64)(magnitude < of_row.trusted_from + of_column.trusted_from) << i;
            sums[i] = times_power(sums[i], -of_row.shift - of_column.shift);
        }
        doubtful &= wanted;
        if (group_sync(group, __reduce_add_sync(~0u, __popcll(doubtful)) > FEW_ENTRIES)) {
            redo_half_tile(a, b, c, k, first_row, first_column, shared.redo[group], group);
            continue;
        }

        c.store(sums, wanted & ~doubtful, row, column, offset);
        while (unsigned lanes = __ballot_sync(~0u, doubtful != 0)) {
            int owner = __ffs(lanes) - 1, i = __ffsll(doubtful) - 1;
            if (lane == owner) doubtful &= doubtful - 1;
            redo_entry(a, b, c, k, __shfl_sync(~0u, row + offset(i).x, owner), __shfl_sync(~0u, column + offset(i).y, owner));
        }
    }
}

extern "C" __global__ void __launch_bounds__(PRODUCT_THREADS, 1)
product(const __grid_constant__ Operand a, const __grid_constant__ Operand b, u64 k, Result c) {
    // The swizzle repeats every 1024 bytes of the address.
    extern __shared__ char memory[];
    Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));
    static_assert(sizeof(Shared) + 1024 <= SHARED_BYTES, "the launch gives too little shared memory");
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(1);
        shared.empty[threadIdx.x].init(8);
    }
    __syncthreads();

    Tiles tiles = {(unsigned)((a.lines + TILE - 1) / TILE), (unsigned)((b.lines + TILE - 1) / TILE)};
    unsigned blocks = (k + BLOCK - 1) / BLOCK;
    int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x % 128 == 0) feed(shared, a, b, tiles, blocks);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        if (c.alpha_at) c.alpha = *c.alpha_at, c.beta = *c.beta_at;
        compute(shared, a, b, c, k, tiles, blocks, group);
    }
}
