// A stack of matrix products. `left` is (ROWS, K_SIZE) and `right` is (K_SIZE, FILTERS), each with its own _START
// and _STEP constants, so either may be a view. See products/live.cl for the rows that are padding.

#include "gpu/operands.cl"
#include "products/live.cl"

FUNCTION Problem set_up(Problem problem, int index, GLOBAL const int* live) {
  problem.group = PROBLEMS == 1 ? 0 : index;
  problem.k_size = LIVE_K;
  problem.live = live;
  return problem;
}

FUNCTION void fetch_left(const Problem own, uint row, uint k, float* run) {
  const uint problem = own.group;
  GLOBAL const int* live = own.live;
  if (!RAGGED_ROWS || row < LIVE_ROWS)
    load_run(run, own.left + LEFT_START + ROW_AT(row) * LEFT_ROW_STEP + K_AT(k) * LEFT_K_STEP, LEFT_RUN);
}

FUNCTION void fetch_right(const Problem own, uint column, uint k, float* run) {
  const uint problem = own.group;
  GLOBAL const int* live = own.live;
  load_run(run, own.right + RIGHT_START + K_AT(k) * RIGHT_K_STEP + column * RIGHT_COLUMN_STEP, RIGHT_RUN);
}

FUNCTION void deliver_window(const Problem problem, const Epilogue epilogue, int row, int column, const float* sums) {
  GLOBAL const int* live = problem.live;
  deliver(epilogue, problem.group * ROWS + ROW_AT(row), column, RAGGED_ROWS && row >= LIVE_ROWS ? 0.0f : sums[0]);
}

#define IS_PADDING(row) (RAGGED_ROWS && (row) >= LIVE_ROWS)
#include "gpu/tiles.cl"
