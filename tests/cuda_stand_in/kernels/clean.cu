// Correct kernels. Matrices are row-major.
#define KERNEL extern "C" __global__ void
#define GROUP_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads) void
#define TILE 16
#define GLOBAL_INDEX (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL increment(float *x, int count) {
    if (GLOBAL_INDEX < count) x[GLOBAL_INDEX] += 1;
}

// c = a b. A block computes one tile of c, and a thread one element.
GROUP_KERNEL((TILE) * (TILE))
matmul(const float *__restrict__ a, const float *__restrict__ b, float *c, int rows, int columns, int depth) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE + 1];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float sum = 0;
    for (int start = 0; start < depth; start += TILE) {
        a_tile[y][x] = row < rows && start + x < depth ? a[row * depth + start + x] : 0;
        b_tile[y][x] = column < columns && start + y < depth ? b[(start + y) * columns + column] : 0;
        __syncthreads();
#pragma unroll
        for (int k = 0; k < TILE; k++) sum += a_tile[y][k] * b_tile[k][x];
        __syncthreads();
    }
    if (row < rows && column < columns) c[row * columns + column] = sum;
}

// Each warp reduces its values, and its first lane merges them into the results.
KERNEL sum_and_max(const int *x, int *results) {
    int sum = x[GLOBAL_INDEX], largest = sum;
    for (int step = 16; step > 0; step /= 2) {
        sum += __shfl_down_sync(0xffffffff, sum, step);
        largest = max(largest, __shfl_xor_sync(0xffffffff, largest, step));
    }
    if (threadIdx.x % 32 == 0) {
        atomicAdd(results, sum);
        atomicMax(results + 1, largest);
    }
}

// Reverses 128 floats, four to a thread.
GROUP_KERNEL(32) reverse(float4 *x) {
    static __shared__ __align__(16) float staged[128];
    float4 own = x[threadIdx.x];
    ((float4 *)staged)[31 - threadIdx.x] = make_float4(own.w, own.z, own.y, own.x);
    __syncthreads();
    x[threadIdx.x] = ((float4 *)staged)[threadIdx.x];
}

__device__ const int PRIMES[4] = {2, 3, 5, 7};

__device__ __forceinline__ int pick(const int *table, int position) { return table[position % 4]; }

// Neighbouring threads write neighbouring bytes, which is no race.
KERNEL look_up(unsigned char *out, const int *unused) {
    int squares[4];
    for (int i = 0; i < 4; i++) squares[i] = i * i;
    out[threadIdx.x] = unused ? *unused : pick(PRIMES, threadIdx.x) + pick(squares, threadIdx.x);
}

// NVIDIA's library, in floats and in doubles. Some of its functions are calls, and some read tables.
#define BOTH_TYPES(name) *out++ = name(x), *out++ = name((double)x);

KERNEL mathematics(double *out, float x) {
    BOTH_TYPES(exp) BOTH_TYPES(log) BOTH_TYPES(log1p) BOTH_TYPES(expm1) BOTH_TYPES(sqrt) BOTH_TYPES(tanh)
    BOTH_TYPES(erf) BOTH_TYPES(erfc) BOTH_TYPES(atan) BOTH_TYPES(asinh) BOTH_TYPES(floor) BOTH_TYPES(cbrt)
    x *= 0x1p60f;
    BOTH_TYPES(sin) BOTH_TYPES(cos) BOTH_TYPES(tan)
    *out++ = powf(x, -0.75f), *out++ = pow((double)x, -0.75);
}

#define TEN(F, tens) F(tens##0) F(tens##1) F(tens##2) F(tens##3) F(tens##4) \
                     F(tens##5) F(tens##6) F(tens##7) F(tens##8) F(tens##9)
#define SIXTY(F, name) TEN(F, name##0) TEN(F, name##1) TEN(F, name##2) \
                       TEN(F, name##3) TEN(F, name##4) TEN(F, name##5)
#define PARAMETER(name) , const float *name
#define COPY(name) *out++ = scale * *name;

KERNEL gather_120(float scale, float *out SIXTY(PARAMETER, a) SIXTY(PARAMETER, b)) {
    SIXTY(COPY, a) SIXTY(COPY, b)
}
