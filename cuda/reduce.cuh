// Stands in for ocl/reduce.cl, with warp shuffles: lanes trade values in a butterfly, and warps through `shared`.

#define WARP (GROUP_SIZE < 32 ? GROUP_SIZE : 32)

FUNCTION float combine(float a, float b, bool maximum) { return maximum ? fmaxf(a, b) : a + b; }

FUNCTION float group_reduce(float value, float* shared, int team, bool maximum) {
  const unsigned lanes = 0xffffffffu >> (32 - WARP);
#pragma unroll
  for (int distance = (team < 32 ? team : 32) / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(lanes, value, distance), maximum);
  if (team <= 32) return value;
  BARRIER();  // the last call's results may still be being read
  if (LOCAL_ID % 32 == 0) shared[LOCAL_ID / 32] = value;
  BARRIER();
  const float* own = shared + LOCAL_ID / team * (team / 32);
  value = own[0];
  UNROLLED(warp, team / 32 - 1) value = combine(value, own[warp + 1], maximum);
  return value;
}

#define group_sum(value, shared) group_reduce(value, shared, GROUP_SIZE, false)
#define group_max(value, shared) group_reduce(value, shared, GROUP_SIZE, true)
