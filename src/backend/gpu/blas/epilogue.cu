// Adds a bias to a batch of row-major matrices in place, and applies an activation.
// One of F16, BF16, F32 and F64 is defined. No header is included, so NVRTC alone compiles it.

#if defined(F16)
typedef unsigned short Stored;
typedef float Value;
__device__ Value load(Stored x) { Value y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
__device__ Stored store(Value x) { Stored y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
#elif defined(BF16)
typedef unsigned short Stored;
typedef float Value;
__device__ Value load(Stored x) { return __uint_as_float((unsigned)x << 16); }
__device__ Stored store(Value x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}
#else
#if defined(F32)
typedef float Value;
#else
typedef double Value;
#endif
typedef Value Stored;
__device__ Value load(Stored x) { return x; }
__device__ Stored store(Value x) { return x; }
#endif

enum Bias { NO_BIAS, PER_COLUMN, PER_ROW };
enum Activation { NO_ACTIVATION, RELU, GELU };

// With `sums`, which are dense, it also does the product's scaling: by what `alpha_at` and `beta_at`
// point to, or else by `alpha` and `beta`.
extern "C" __global__ void epilogue(Stored* c, const Stored* bias, const float* sums, const float* alpha_at,
                                    const float* beta_at, size_t rows, size_t columns, size_t batch,
                                    size_t row_stride, size_t batch_stride, float alpha, float beta,
                                    Bias bias_kind, Activation activation) {
    if (sums && alpha_at) alpha = *alpha_at, beta = *beta_at;
    size_t threads = (size_t)gridDim.x * blockDim.x;
    for (size_t at = (size_t)blockIdx.x * blockDim.x + threadIdx.x; at < batch * rows * columns; at += threads) {
        size_t column = at % columns, row = at / columns % rows, matrix = at / columns / rows;
        Stored* entry = c + matrix * batch_stride + row * row_stride + column;
        Value x = !sums ? load(*entry) : alpha * sums[at] + (beta != 0 ? beta * load(*entry) : 0);
        if (bias_kind != NO_BIAS) x += load(bias[bias_kind == PER_ROW ? row : column]);
        if (activation == RELU && x < 0) x = 0;
        if (activation == GELU) x = x / 2 * (1 + tanh(Value(0.7978845608028654) * (x + Value(0.044715) * x * x * x)));
        *entry = store(x);
    }
}
