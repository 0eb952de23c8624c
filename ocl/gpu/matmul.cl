// A stack of matrix products. `left` is (ROWS, DEPTH) and `right` is (DEPTH, FILTERS), each with its own _START
// and _STEP constants, so either may be a view. With DEPTH_PER_SAMPLE, only live samples are summed.

#include "gpu/operands.cl"

FUNCTION Problem set_up(Problem problem, int index, GLOBAL const int* live) {
  problem.group = PROBLEMS == 1 ? 0 : index;
  if (DEPTH_PER_SAMPLE) problem.depth = live[0] * DEPTH_PER_SAMPLE;
  return problem;
}

FUNCTION void fetch_left(const Problem own, uint row, uint k, float* run) {
  const uint problem = own.group;
  load_run(run, own.left + LEFT_START + row * LEFT_ROW_STEP + k * LEFT_DEPTH_STEP, LEFT_RUN);
}

FUNCTION void fetch_right(const Problem own, uint column, uint k, float* run) {
  const uint problem = own.group;
  load_run(run, own.right + RIGHT_START + k * RIGHT_DEPTH_STEP + column * RIGHT_COLUMN_STEP, RIGHT_RUN);
}

FUNCTION void deliver_window(const Problem problem, const Epilogue epilogue, int row, int column, const float* sums) {
  deliver(epilogue, problem.group * ROWS + row, column, sums[0]);
}

#include "gpu/tiles.cl"
