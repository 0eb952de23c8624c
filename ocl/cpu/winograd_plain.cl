// Prefetching a slice of a block of weights, or of their gradient, in the plain layout. It lies in OUTER_RUNS ×
// INNER_RUNS runs of RUN_FLOATS, which begin at SLICE_START.

#include "cpu/winograd_squares.cl"
#include "products/packing.cl"

// The share of one of POINTS turns. The slice has the channels from `first` on.
FUNCTION void expect_slice(GLOBAL const float* plain, int block, int first, int turn) {
  const int steps = CEIL_DIV(LINES_OF(RUN_FLOATS), 8), lines = CEIL_DIV(LINES_OF(RUN_FLOATS), steps);
  plain += SLICE_START + block / BLOCKS * GROUP_STEP + block % BLOCKS * LANES * LANE_STEP + first * INNER_STEP;
  FOR_SHARE(step, OUTER_RUNS * INNER_RUNS * steps, turn, POINTS) {
    const uint run = step / steps;
    GLOBAL const float* start = plain + run / INNER_RUNS * OUTER_RUN_STEP + run % INNER_RUNS * INNER_RUN_STEP;
    UNROLLED(i, lines) prefetch(start + (step % steps * lines + i) * LINE_FLOATS, 1);
  }
}
