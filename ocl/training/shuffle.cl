// A shuffle with no table: the twin of units/loading/shuffle.py, which explains it.

#include "numbers/unsigned.cl"
#include "random/lanes.cl"

#if WIDTH == 1
#define as_unsigned(lanes) ((uint)(lanes))
#define scramble_of_lanes scramble
#endif

typedef union { uvec all[VECTORS(ROWS)]; int of[VECTORS(ROWS) * WIDTH]; } Indices;

// Turns positions below `count` into their samples. Several vectors at once hide the latency of each.
FUNCTION void shuffle_indices(Indices* indices, int count, uint key, int half_bits) {
  const uint mask = (1u << half_bits) - 1;
  for (int is_first = 1, any_pending = 1; any_pending; is_first = 0) {
    uvec left[VECTORS(ROWS)], right[VECTORS(ROWS)];
    UNROLLED(v, VECTORS(ROWS)) left[v] = indices->all[v] >> half_bits, right[v] = indices->all[v] & mask;
    UNROLLED(turn, SHUFFLE_ROUNDS) UNROLLED(v, VECTORS(ROWS)) {
      const uvec mixed = left[v] ^ (scramble_of_lanes(right[v] ^ scramble(key + turn)) & mask);
      left[v] = right[v];
      right[v] = mixed;
    }
    const uvec least_pending = (uvec)(is_first ? 0u : (uint)count);
    vec pending = 0.0f;
    UNROLLED(v, VECTORS(ROWS)) {
      indices->all[v] = indices->all[v] >= least_pending ? left[v] << half_bits | right[v] : indices->all[v];
      pending = indices->all[v] >= (uvec)((uint)count) ? (vec)(1.0f) : pending;
    }
    any_pending = sum_of_lanes(pending) > 0.0f;
  }
}
