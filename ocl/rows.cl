// Kernels in which a TEAM of work-items shares each row of a matrix. Unless they say otherwise, that is a work-group.

#include "reduce.cl"
#include "vectors.cl"

#ifndef TEAM
#define TEAM GROUP_SIZE
#endif
#define MEMBER (LOCAL_ID % TEAM)
#define STRIDE (TEAM * WIDTH)

// The work-item's vectors among `count` entries from `first` on.
#if CPU_SHAPES
#define FOR_VECTORS(at, first, count) for (int at = first; at < (first) + (count); at += WIDTH)
#else
// With a constant number of turns the loop unrolls, and a short row stays in registers from one pass to the next.
#define FOR_VECTORS(at, first, count)                                                            \
  for (int turn = 0, at = (first) + MEMBER; turn < CEIL_DIV(count, TEAM); turn++, at += TEAM) \
    if ((count) % TEAM == 0 || at < (first) + (count))
#endif

// The vector at `at` in a row, with `filler` in the lanes past the row's end.
FUNCTION vec up_to_end(vec value, int at, int length, float filler) {
  return length % WIDTH == 0 ? value : at + LANE_NUMBERS < length ? value : (vec)(filler);
}

// Like fmax, it passes over NaN.
FUNCTION float max_of_lanes(vec value) {
#if WIDTH == 1
  return value;
#else
#if WIDTH == 16
  const float8 eight = fmax(value.lo, value.hi);
  const float4 four = fmax(eight.lo, eight.hi);
#elif WIDTH == 8
  const float4 four = fmax(value.lo, value.hi);
#else
  const float4 four = value;
#endif
  const float2 two = fmax(four.lo, four.hi);
  return fmax(two.x, two.y);
#endif
}

#define row_sum(value, shared) group_reduce(sum_of_lanes(value), shared, TEAM, false)
#define row_max(value, shared) group_reduce(max_of_lanes(value), shared, TEAM, true)
