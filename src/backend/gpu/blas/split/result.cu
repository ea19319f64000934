// How entries of C are stored.

enum BiasKind { NO_BIAS, PER_COLUMN, PER_ROW };
enum Activation { NO_ACTIVATION, RELU, GELU };

// The tanh form, as (1 + tanh u) / 2 = 1 / (1 + exp(-2 u)).
__device__ float gelu(float x) { return __fdividef(x, 1 + __expf(-1.5957691216f * (x + 0.044715f * x * x * x))); }

struct Result {
    float* values;
    u64 row_step;
    const float* bias;
    const float *alpha_at, *beta_at;  // If not null, these replace alpha and beta.
    float alpha, beta;
    BiasKind bias_kind;
    Activation activation;

    // Stores those of `products` whose bit is set in `chosen`. `offset(i)` is where entry i lies from
    // (row, column). Each step takes all entries, so that their loads are in flight together.
    template <int N, typename Offset>
    __device__ void store(float (&products)[N], u64 chosen, u64 row, u64 column, Offset offset) const {
        float* first = values + row * row_step + column;
        auto entry = [&](int i) { return first + offset(i).x * row_step + offset(i).y; };
        auto for_each = [&](auto step) {
#pragma unroll
            for (int i = 0; i < N; i++) step(products[i], i, chosen >> i & 1);
        };
        for_each([&](float& x, int, bool) { x *= alpha; });
        if (beta != 0.0f) for_each([&](float& x, int i, bool on) { x = fmaf(beta, on ? *entry(i) : 0.0f, x); });
        if (bias_kind == PER_ROW) for_each([&](float& x, int i, bool on) { x += on ? bias[row + offset(i).x] : 0.0f; });
        if (bias_kind == PER_COLUMN) for_each([&](float& x, int i, bool on) { x += on ? bias[column + offset(i).y] : 0.0f; });
        if (activation == RELU) for_each([](float& x, int, bool) { x = x < 0.0f ? 0.0f : x; });
        if (activation == GELU) for_each([](float& x, int, bool) { x = gelu(x); });
        if constexpr (N > 1) {
            if (offset(1).y == 1 && chosen == ~0ull && ((u64)first | row_step * 4) % 8 == 0) {
                return for_each([&](float& x, int i, bool) {
                    if (i % 2) *(float2*)entry(i - 1) = make_float2(products[i - i % 2], x);
                });
            }
        }
        for_each([&](float& x, int i, bool on) {
            if (on) *entry(i) = x;
        });
    }
};

// A bit for each of a thread's 64 entries that lies within C.
template <typename Offset> __device__ u64 inside(const Operand& a, const Operand& b, u64 row, u64 column, Offset offset) {
    int rows_left = (int)(a.lines - row), columns_left = (int)(b.lines - column);
    if (offset(63).x < rows_left && offset(63).y < columns_left) return ~0ull;
    u64 bits = 0;
#pragma unroll 1
    for (int i = 0; i < 64; i++) bits |= (u64)(offset(i).x < rows_left && offset(i).y < columns_left) << i;
    return bits;
}
