// A stack of matrix products. `left` is (ROWS, K_SIZE) and `right` is (K_SIZE, FILTERS), each with its own _START
// and _STEP constants, so either may be a view. See products/live.cl for the rows that are padding.

#include "gpu/operands.cl"
#include "products/live.cl"

FUNCTION Problem set_up(Problem problem, int index, GLOBAL const int* live) {
  problem.group = PROBLEMS == 1 ? 0 : index;
  problem.rows = LIVE_ROWS;
  problem.k_size = LIVE_K;
  problem.live = live;
  return problem;
}

// Past the end, `live` has nothing to look up.
#define K_WITHIN(k) K_AT(RAGGED_K ? min(k, (uint)K_SIZE - 1) : (k))

FUNCTION Place left_place(const Problem own, uint row, uint k) {
  const uint problem = own.group;
  GLOBAL const int* live = own.live;
  return place_at(!RAGGED_ROWS || row < own.rows, LEFT_START + ROW_AT(row) * LEFT_ROW_STEP + K_WITHIN(k) * LEFT_K_STEP);
}

FUNCTION Place right_place(const Problem own, uint column, uint k) {
  const uint problem = own.group;
  GLOBAL const int* live = own.live;
  return place_at(true, RIGHT_START + column * RIGHT_COLUMN_STEP + K_WITHIN(k) * RIGHT_K_STEP);
}

FUNCTION void deliver_window(const Problem problem, const Epilogue epilogue, int row, int column, const float* sums) {
  GLOBAL const int* live = problem.live;
  deliver(epilogue, problem.group * ROWS + ROW_AT(row), column, RAGGED_ROWS && row >= LIVE_ROWS ? 0.0f : sums[0]);
}

#include "gpu/tiles.cl"
