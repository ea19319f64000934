extern "C" __global__ void empty(const float* a, const float* b, float* c) {}

extern "C" __global__ void add_bias(float* y, const float* bias, unsigned columns, unsigned len,
                                    unsigned is_relu) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= len) return;
    float sum = y[i] + bias[i % columns];
    y[i] = is_relu ? fmaxf(sum, 0.0f) : sum;
}

// Adds to every element after about 50 ms, so that work which does not wait for it runs first.
extern "C" __global__ void add_late(unsigned* x, unsigned amount, unsigned len) {
    long long start = clock64();
    while (clock64() - start < 100000000) {}
    for (unsigned i = threadIdx.x; i < len; i += blockDim.x) x[i] += amount;
}
