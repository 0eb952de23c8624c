// Stands in for ocl/attention/gpu/group.cl, with warp shuffles, and tiles of more than 48 KB.

// A work-item may need all the registers that it can have.
#undef KERNEL
#define KERNEL extern "C" __global__ __launch_bounds__(GROUP_SIZE, 1) void

#ifdef LOCAL_BYTES
#define LOCAL_TILES(name)                                                      \
  DYNAMIC_LOCAL_BYTES(memory);                                                 \
  static_assert(sizeof(Tiles) <= LOCAL_BYTES, "the plan has too little room"); \
  Tiles& name = *(Tiles*)memory
#else
#define LOCAL_TILES(name) LOCAL_ARRAY Tiles name
#endif
#define EXCHANGE_SIZE 1

FUNCTION void combine_holders(Lanes values, float* exchange, bool maximum) {
#pragma unroll
  for (int distance = ACROSS / 2; distance > 0; distance /= 2) FOR_LANES(v) {
    const float other = __shfl_xor_sync(0xffffffffu, values[v], distance);
    values[v] = maximum ? fmaxf(values[v], other) : values[v] + other;
  }
}
