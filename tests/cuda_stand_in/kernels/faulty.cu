// One planted fault to a kernel. Each runs as 2 blocks of 64 threads, on 128 zeros `x` and 128 floats
// `fresh` that nothing has written.
#define KERNEL(name) extern "C" __global__ void name(float *x, float *fresh)
#define THREAD threadIdx.x
#define INDEX (int)(blockIdx.x * blockDim.x + threadIdx.x)

KERNEL(write_past_end) { x[INDEX + 1] = 1; }

KERNEL(read_before_start) { fresh[INDEX] = x[INDEX - 1]; }

KERNEL(used_end_of_a_vector) {
    __shared__ __align__(16) float three[3];
    float4 four;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
                 : "r"((unsigned)__cvta_generic_to_shared(three)));
    x[INDEX] = four.w;
}

KERNEL(null_pointer) { fresh[INDEX] = *((float **)x)[0]; }

KERNEL(past_shared_array) {
    __shared__ float first[32], second[32];
    volatile float *pointer = x[0] == 0 ? first : second;
    pointer[THREAD] = 1;
}

KERNEL(past_local_array) {
    float local[4] = {x[0], x[1], x[2], x[3]};
    fresh[INDEX] = local[THREAD];
}

KERNEL(no_barrier_before_read) {
    __shared__ float staged[64];
    staged[THREAD] = x[INDEX];
    x[INDEX] = staged[THREAD / 2];
}

KERNEL(no_barrier_before_overwrite) {
    volatile __shared__ float staged[64];
    staged[THREAD] = 1;
    __syncthreads();
    x[INDEX] = staged[63 - THREAD];
    staged[THREAD] = 2;
}

KERNEL(shuffle_as_barrier) {
    float first = __shfl_xor_sync(0xffffffff, x[INDEX / 32], 1);
    if (THREAD % 32 == 0) x[INDEX / 32] = first;
}

KERNEL(blocks_write_one_place) {
    if (THREAD == 0) x[0] += 1;
}

KERNEL(block_overwrites_input) {
    fresh[INDEX] = x[0];
    __syncthreads();
    if (INDEX == 127) x[0] = 1;
}

KERNEL(total_read_too_early) {
    atomicAdd((int *)x, 1);
    __syncthreads();
    if (blockIdx.x == 1) fresh[INDEX] = x[0];
}

KERNEL(two_barriers) {
    if (THREAD < 32) asm volatile("bar.sync 0;"); else asm volatile("barrier.sync 0;");
}

KERNEL(return_before_barrier) {
    if (THREAD >= 60) return;
    __syncthreads();
}

KERNEL(half_warp_shuffles) {
    if (THREAD % 2) x[INDEX] = __shfl_down_sync(0xffffffff, 1.0f, 2);
    __syncthreads();
}

KERNEL(misaligned_global) {
    float4 four = *(float4 *)(x + 1);
    fresh[INDEX] = four.x + four.w;
}

KERNEL(shared_without_align) {
    __shared__ float staged[256];
    unsigned address = __cvta_generic_to_shared(staged + 4 * THREAD);
    asm volatile("st.shared.v4.f32 [%0], {%1, %1, %1, %1};" : : "r"(address), "f"(1.0f));
}

KERNEL(uninitialised_global) { x[INDEX] = fresh[INDEX]; }

KERNEL(shared_left_by_another_block) {
    __shared__ float staged[64];
    if (blockIdx.x == 0) staged[THREAD] = x[INDEX];
    __syncthreads();
    x[INDEX] = staged[THREAD];
}

KERNEL(divide_by_zero) { fresh[INDEX] = INDEX / (int)x[0]; }

KERNEL(syncwarp_across_warps) {
    volatile __shared__ float staged[64];
    staged[THREAD] = 1;
    __syncthreads();
    x[INDEX] = staged[THREAD % 32];
    __syncwarp();
    if (THREAD >= 32) staged[THREAD % 32] = 2;
}

KERNEL(stale_read_only_cache) {
    x[INDEX] = 1;
    __syncthreads();
    fresh[INDEX] = __ldg(x + (INDEX ^ 1));
}

KERNEL(past_dynamic_shared) {
    extern __shared__ float dynamic[];
    ((volatile float *)dynamic)[THREAD] = 1;
}

KERNEL(outside_own_mask) { x[INDEX] = __shfl_xor_sync(0xffff, x[INDEX], 1); }

__device__ void copy_async(float *to, const float *from) {
    unsigned address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(address), "l"(from) : "memory");
}
#define COMMIT() asm volatile("cp.async.commit_group;" : : : "memory")
#define WAIT(pending) asm volatile("cp.async.wait_group " #pending ";" : : : "memory")

KERNEL(copy_in_the_pending_group) {
    __shared__ float staged[2][64];
    for (int stage = 0; stage < 2; stage++) {
        copy_async(&staged[stage][THREAD], x + INDEX);
        COMMIT();
    }
    WAIT(1);
    __syncthreads();
    fresh[INDEX] = staged[0][THREAD] + staged[1][THREAD];
}

KERNEL(copy_never_committed) {
    __shared__ float staged[64];
    copy_async(staged + THREAD, x + INDEX);
    WAIT(0);
    fresh[INDEX] = staged[THREAD];
}

KERNEL(barrier_before_the_wait) {
    __shared__ float staged[64];
    copy_async(staged + THREAD, x + INDEX);
    COMMIT();
    __syncthreads();
    WAIT(0);
    fresh[INDEX] = staged[THREAD ^ 1];
}

KERNEL(copy_over_what_is_being_read) {
    __shared__ float staged[64];
    staged[THREAD] = x[INDEX];
    __syncthreads();
    fresh[INDEX] = staged[THREAD ^ 1];
    copy_async(staged + THREAD, x + INDEX);
}

__device__ float load_matrix(const float *row) {
    unsigned word, address = __cvta_generic_to_shared(row);
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(word) : "r"(address) : "memory");
    return __uint_as_float(word);
}

KERNEL(misaligned_matrix_row) {
    __shared__ __align__(16) float staged[64];
    staged[THREAD] = x[INDEX];
    __syncthreads();
    x[INDEX] = load_matrix(staged + THREAD % 8 * 6);
}

KERNEL(matrix_for_half_a_warp) {
    __shared__ __align__(16) float staged[64];
    staged[THREAD] = x[INDEX];
    __syncthreads();
    if (THREAD < 48) x[INDEX] = load_matrix(staged + THREAD % 8 * 4);
}
