// One planted fault to a kernel. Each runs as 2 blocks of 64 threads, on 128 zeros `x` and 128 floats
// `fresh` that nothing has written.
#define KERNEL(name) extern "C" __global__ void name(float *x, float *fresh)
#define THREAD threadIdx.x
#define INDEX (int)(blockIdx.x * blockDim.x + threadIdx.x)

KERNEL(write_past_end) { x[INDEX + 1] = 1; }

KERNEL(read_before_start) { fresh[INDEX] = x[INDEX - 1]; }

KERNEL(null_pointer) { fresh[INDEX] = *(x[0] == 0 ? nullptr : x); }

KERNEL(past_shared_row) {
    __shared__ float tile[2][63];
    tile[0][THREAD] = 1;
}

KERNEL(past_shared_array) {
    __shared__ float first[32], second[32];
    float *pointer = x[0] == 0 ? first : second;
    pointer[THREAD] = 1;
}

KERNEL(past_local_array) {
    float local[4] = {};
    x[INDEX] = local[THREAD];
}

KERNEL(no_barrier_before_read) {
    __shared__ float staged[64];
    staged[THREAD] = 1;
    x[INDEX] = staged[THREAD / 2];
}

KERNEL(no_barrier_before_overwrite) {
    __shared__ float staged[64];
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
    if (THREAD < 32) __syncthreads(); else __syncthreads();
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
    ((float4 *)staged)[THREAD] = make_float4(1, 2, 3, 4);
}

KERNEL(uninitialised_global) { x[INDEX] = fresh[INDEX]; }

KERNEL(shared_left_by_another_block) {
    __shared__ float staged[64];
    if (blockIdx.x == 0) staged[THREAD] = 1;
    __syncthreads();
    x[INDEX] = staged[THREAD];
}

KERNEL(divide_by_zero) { fresh[INDEX] = INDEX / (int)x[0]; }
