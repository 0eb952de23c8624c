// What a warp does together. Each kernel runs as one warp.
#define KERNEL extern "C" __global__ void
#define LANE threadIdx.x
#define ALL 0xffffffffu

KERNEL shuffles(int *out) {
    int results[] = {
        __shfl_sync(ALL, (int)LANE, 11, 8),     __shfl_up_sync(ALL, (int)LANE, 3, 16),
        __shfl_down_sync(ALL, (int)LANE, 3, 8), __shfl_xor_sync(ALL, (int)LANE, 5),
        (int)__ballot_sync(ALL, LANE % 8 == 1), __any_sync(ALL, LANE == 7),
        __all_sync(ALL, LANE != 7),
    };
    for (int i = 0; i < 7; i++) out[32 * i + LANE] = results[i];
}

__device__ __noinline__ int steps_to_one(int n) {
    int steps = 0;
    for (; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
    return steps;
}

// Lanes part in a loop inside two calls, and meet again to trade results.
KERNEL divergence(int *out) {
    __shared__ int traded[32];
    traded[LANE] = LANE % 3 ? steps_to_one(LANE + 1) : -steps_to_one(LANE + 2);
    __syncwarp();
    out[LANE] = traded[31 - LANE];
}

__device__ unsigned in_shared(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// Lane i copies i % 17 of its 16 bytes.
KERNEL partial_copies(const uint4 *x, uint4 *out) {
    extern __shared__ uint4 staged[];
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 : : "r"(in_shared(staged + LANE)), "l"(x + LANE), "r"(LANE % 17) : "memory");
    asm volatile("cp.async.wait_all;" : : : "memory");
    out[LANE] = staged[LANE];
}

#define MMA(shape, type)                                                                                          \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, "                \
                 "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                                  \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// c (16 × 8) += left (16 rows of 32 bytes) times the transpose of right (8 such rows).
template <bool bfloat16> __device__ void product(const uint4 *left, const uint4 *right, float *c) {
    __shared__ uint4 lefts[32], rights[16];
    lefts[LANE] = left[LANE];
    if (LANE < 16) rights[LANE] = right[LANE];
    __syncwarp();
    unsigned a[4], b[2];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(in_shared(lefts + LANE % 16 * 2 + LANE / 16)) : "memory");
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(b[0]), "=r"(b[1]) : "r"(in_shared(rights + LANE % 8 * 2 + LANE / 8)) : "memory");
    float sums[4];
    for (int i = 0; i < 4; i++) sums[i] = c[2 * LANE + i % 2 + i / 2 * 64];
    if (bfloat16) MMA("m16n8k16", "bf16"); else MMA("m16n8k8", "tf32");
    for (int i = 0; i < 4; i++) c[2 * LANE + i % 2 + i / 2 * 64] = sums[i];
}

KERNEL product_tf32(const uint4 *left, const uint4 *right, float *c) { product<false>(left, right, c); }
KERNEL product_bf16(const uint4 *left, const uint4 *right, float *c) { product<true>(left, right, c); }

// Transposes an 8 × 8 matrix in each of three ways.
KERNEL transposes(const unsigned *x, unsigned *out) {
    __shared__ __align__(16) unsigned plain[32], turned[32];
    unsigned word = x[LANE], loaded, moved;
    asm volatile("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%0], {%1};"
                 : : "r"(in_shared(plain + LANE % 8 * 4)), "r"(word) : "memory");
    asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};"
                 : : "r"(in_shared(turned + LANE % 8 * 4)), "r"(word) : "memory");
    __syncwarp();
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
                 : "=r"(loaded) : "r"(in_shared(plain + LANE % 8 * 4)) : "memory");
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(moved) : "r"(word));
    out[LANE] = turned[LANE], out[32 + LANE] = loaded, out[64 + LANE] = moved;
}
