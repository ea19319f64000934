// Entries that the halves cannot be trusted for are redone from the f32 operands, with sums in f64.

// One entry, by one warp.
__device__ void redo_entry(const Operand& a, const Operand& b, const Result& c, u64 k, u64 row, u64 column) {
    const float *left = a.values + row * a.line_step, *right = b.values + column * b.line_step;
    double sum = 0;
#pragma unroll 16
    for (u64 at = threadIdx.x % 32; at < k; at += 32) {
        sum = fma((double)__ldg(left + at * a.k_step), (double)__ldg(right + at * b.k_step), sum);
    }
    for (int lanes = 1; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    float product[1] = {(float)sum};
    c.store(product, threadIdx.x % 32 == 0, row, column, [](int) { return make_int2(0, 0); });
}

constexpr int REDO_DEPTH = 8;

struct RedoSpace {
    double a[REDO_DEPTH][TILE / 2], b[REDO_DEPTH][TILE];
};

// A thread's share of `REDO_DEPTH` entries of `LINES` lines: the same line, at several depths.
template <int LINES> struct Strip {
    static constexpr int COUNT = REDO_DEPTH * LINES / 128;
    float values[COUNT];

    __device__ void load(const Operand& operand, u64 first_line, u64 from, u64 k) {
        u64 line = first_line + threadIdx.x % LINES, at = from + threadIdx.x % 128 / LINES * COUNT;
#pragma unroll
        for (int i = 0; i < COUNT; i++, at++) {
            bool is_inside = line < operand.lines && at < k;
            values[i] = is_inside ? __ldg(operand.values + line * operand.line_step + at * operand.k_step) : 0.0f;
        }
    }

    __device__ void store(double (&space)[REDO_DEPTH][LINES]) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) space[threadIdx.x % 128 / LINES * COUNT + i][threadIdx.x % LINES] = values[i];
    }
};

// 64 rows by 128 columns, by one warpgroup. Each thread has 8 by 8 of them.
__device__ void redo_half_tile(const Operand& a, const Operand& b, const Result& c, u64 k, u64 first_row,
                               u64 first_column, RedoSpace& space, int group) {
    int row = threadIdx.x % 128 / 16 * 8, column = threadIdx.x % 16;
    double sums[8][8] = {};
    Strip<TILE / 2> left;
    Strip<TILE> right;
    left.load(a, first_row, 0, k);
    right.load(b, first_column, 0, k);
    for (u64 at = 0; at < k; at += REDO_DEPTH) {
        left.store(space.a);
        right.store(space.b);
        group_sync(group);
        left.load(a, first_row, at + REDO_DEPTH, k);
        right.load(b, first_column, at + REDO_DEPTH, k);
#pragma unroll 1
        for (int depth = 0; depth < REDO_DEPTH; depth++) {
#pragma unroll
            for (int i = 0; i < 64; i++) {
                sums[i / 8][i % 8] = fma(space.a[depth][row + i / 8], space.b[depth][column + i % 8 * 16], sums[i / 8][i % 8]);
            }
        }
        group_sync(group);
    }
    auto offset = [](int i) { return make_int2(i / 8, i % 8 * 16); };
    float products[64];
#pragma unroll
    for (int i = 0; i < 64; i++) products[i] = sums[i / 8][i % 8];
    u64 own_row = first_row + row, own_column = first_column + column;
    c.store(products, inside(a, b, own_row, own_column, offset), own_row, own_column, offset);
}
