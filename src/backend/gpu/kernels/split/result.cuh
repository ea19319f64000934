// How entries of C are stored.

#pragma once

#include "common.cuh"

enum BiasKind { NO_BIAS, PER_COLUMN, PER_ROW };
enum Activation { NO_ACTIVATION, RELU, GELU };

// The tanh form, as (1 + tanh u) / 2 = 1 / (1 + exp(-2 u)).
__device__ float gelu(float x) { return __fdividef(x, 1 + __expf(-1.5957691216f * (x + 0.044715f * x * x * x))); }

// Neighbours in a row of C, one or four. Left to itself, the compiler branches around their stores, or merges
// them with those of other branches and so takes them apart.
template <int N> struct alignas(N * 4) Run {
    float values[N];

    // Or else -0.
    __device__ void load(const float* from, bool is_wanted) {
#pragma unroll
        for (float& value : values) value = -0.0f;
        if (is_wanted) *this = *(const Run*)from;
    }

    __device__ static void store(float* to, const float* values, bool is_wanted) {
        if constexpr (N == 4) {
            asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0;"
                         "@wanted st.global.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(__cvta_generic_to_global(to)),
                         "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"((unsigned)is_wanted)
                         : "memory");
        } else {
            asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted st.global.f32 [%0], %1; }" ::"l"(
                             __cvta_generic_to_global(to)),
                         "f"(*values), "r"((unsigned)is_wanted)
                         : "memory");
        }
    }
};

struct Scalars {
    float alpha, beta;
};

struct Result {
    float* values;
    u64 row_step, batch_step;
    const float* bias;
    const float *alpha_at, *beta_at;  // Each that is not null replaces its scalar.
    float alpha, beta;
    BiasKind bias_kind;
    Activation activation;
    unsigned first_row, first_column;  // Where the launch's part of C begins.
    u64 is_symmetric;  // Whether B is the transpose of A. A product below the diagonal then serves above it too.

    __device__ float* at(u64 batch, u64 row, u64 column) const {
        return values + batch * batch_step + row * row_step + column;
    }

    __device__ Scalars scalars() const { return {alpha_at ? *alpha_at : alpha, beta_at ? *beta_at : beta}; }

    // Stores those of `products` whose bit is set in `chosen`. `offset(i)` is where entry i lies from
    // (row, column) of the part. Each `RUN` of them are neighbours in a row, and those `N / DOWN` apart in a column.
    template <int RUN, int DOWN, int N, typename Offset>
    __device__ void store(float (&products)[N], unsigned chosen, u64 batch, unsigned row, unsigned column,
                          Offset offset) const {
        row += first_row, column += first_column;
        if (is_symmetric) {
            auto by_columns = [](int i) { return i % DOWN * (N / DOWN) + i / DOWN; };
            auto mirrored_offset = [&](int i) { return make_int2(offset(by_columns(i)).y, offset(by_columns(i)).x); };
            float mirrored[N];
            unsigned mirrored_chosen = 0;
#pragma unroll
            for (int i = 0; i < N; i++) {
                int from = by_columns(i), below = (int)(row - column) + offset(from).x - offset(from).y;
                mirrored[i] = products[from];
                if (below > 0) mirrored_chosen |= chosen >> from << i & 1 << i;
                if (below < 0) chosen &= ~(1 << from);
            }
            write<DOWN>(mirrored, mirrored_chosen, batch, column, row, mirrored_offset);
        }
        write<RUN>(products, chosen, batch, row, column, offset);
    }

    template <int RUN, int N, typename Offset>
    __device__ void write(float (&products)[N], unsigned chosen, u64 batch, unsigned row, unsigned column,
                          Offset offset) const {
        float* first = at(batch, row, column);
        if (RUN > 1 && chosen == ~0u >> (32 - N) && ((u64)first | row_step * 4) % sizeof(Run<RUN>) == 0) {
            write_runs<RUN>(products, scalars(), first, row, column, offset, [](int) { return true; });
        } else {
            write_runs<1>(products, scalars(), first, row, column, offset, [&](int i) { return chosen >> i & 1; });
        }
    }

    // Stores the aligned runs that start at each entry i for which `is_chosen(i)`. (row, column) is of all of C.
    //
    // Each step takes all entries, so that their loads are in flight together. An option that is off adds -0,
    // which changes no bit: a warp that has its scheduler to itself loses more time to a branch.
    template <int RUN, int N, typename Offset, typename Chosen>
    __device__ void write_runs(float (&products)[N], Scalars scalars, float* first, unsigned row, unsigned column,
                               Offset offset, Chosen is_chosen) const {
        auto entry = [&](int i) { return first + offset(i).x * row_step + offset(i).y; };
        Run<RUN> old[N / RUN];
        float biases[N];
#pragma unroll
        for (int i = 0; i < N; i += RUN) old[i / RUN].load(entry(i), scalars.beta != 0.0f && is_chosen(i));
#pragma unroll
        for (int i = 0; i < N; i++) biases[i] = -0.0f;
        if (bias_kind != NO_BIAS) {
            const float* own = bias + (bias_kind == PER_ROW ? row : column);
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (is_chosen(i - i % RUN)) biases[i] = own[bias_kind == PER_ROW ? offset(i).x : offset(i).y];
            }
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            // As in BLAS, an alpha of 0 leaves the products out, even infinities and NaNs.
            float x = scalars.alpha == 0.0f ? 0.0f : __fmul_rn(products[i], scalars.alpha);
            products[i] = fmaf(scalars.beta, old[i / RUN].values[i % RUN], x) + biases[i];
        }
        if (__builtin_expect(activation != NO_ACTIVATION, false)) {
#pragma unroll
            for (float& x : products) x = activation == GELU ? gelu(x) : x < 0.0f ? 0.0f : x;
        }
#pragma unroll
        for (int i = 0; i < N; i += RUN) Run<RUN>::store(entry(i), &products[i], is_chosen(i));
    }
};
