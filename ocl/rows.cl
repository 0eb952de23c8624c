// Kernels in which a work-group takes whole rows of a matrix, and its work-items share each row.
// If ALONE, each work-item has rows of its own.
// Their grid is row_teams in veles_lite/kernels/launch.py.

#include "reduce.cl"
#include "vectors.cl"

#ifndef ALONE
#define ALONE 0
#endif
#define MEMBER (ALONE ? 0 : LOCAL_ID)

#if ALONE
#define FOR_ROWS(row, count) FOR_EACH(row, count)
#else
#define FOR_ROWS(row, count) FOR_TEAMS(row, count)
#endif

#define FOR_VECTORS(at, length) for (int at = MEMBER * WIDTH; at < (length); at += (ALONE ? 1 : GROUP_SIZE) * WIDTH)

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

#define row_sum(value, shared) (ALONE ? sum_of_lanes(value) : group_sum(sum_of_lanes(value), shared))
#define row_max(value, shared) (ALONE ? max_of_lanes(value) : group_max(max_of_lanes(value), shared))
