// result = left × right. `left` is (ROWS, DEPTH) and `right` is (DEPTH, FILTERS), each with its own _STEP constants,
// so either may be stored transposed. With DEPTH_PER_SAMPLE, only live samples are summed.

#include "gpu/operands.cl"

FUNCTION Problem set_up(Problem problem, int index, GLOBAL const int* live) {
  if (DEPTH_PER_SAMPLE) problem.depth = live[0] * DEPTH_PER_SAMPLE;
  return problem;
}

FUNCTION void fetch_left(const Problem problem, uint row, uint k, float* run) {
  load_run(run, problem.left + row * LEFT_ROW_STEP + k * LEFT_DEPTH_STEP, LEFT_RUN);
}

FUNCTION void fetch_right(const Problem problem, uint column, uint k, float* run) {
  load_run(run, problem.right + k * RIGHT_DEPTH_STEP + column * RIGHT_COLUMN_STEP, RIGHT_RUN);
}

FUNCTION void deliver_window(const Problem problem, const Result result, int row, int column, const float* sums) {
  deliver(result, row, column, sums[0]);
}

#include "gpu/tiles.cl"
