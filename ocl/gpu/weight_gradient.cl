// The weight gradient of a correlation with UP == 1, as a matrix product whose left side is never built.
//
// A row is (KERNEL_Y, KERNEL_X, CHANNELS), a column is a filter, and K runs over the target pixels of the
// samples. `left` is the source and `right` the delta, whose Image is DELTA. There is a problem for each group.

#include "gpu/operands.cl"

FUNCTION Problem set_up(Problem problem, int index, GLOBAL const int* live) {
  problem.group = index;
  return problem;
}

FUNCTION void fetch_left(const Problem problem, uint row, uint k, float* run) {
  const Image source = SOURCE, delta = DELTA;
  const int y = k / delta.columns % delta.rows * STRIDE_Y + row / (KERNEL_X * CHANNELS) * DILATION_Y - PADDING_Y;
  const int x = k % delta.columns * STRIDE_X + row / CHANNELS % KERNEL_X * DILATION_X - PADDING_X;
  load_channels(run, LEFT_RUN, source, problem.left, problem.left_offsets, k / (K_SIZE / BATCH), y, x,
                problem.group * CHANNELS + row % CHANNELS);
}

FUNCTION void fetch_right(const Problem problem, uint column, uint k, float* run) {
  const Image delta = DELTA;
  const int channel = problem.group * FILTERS + column;
  if (delta.pool_rows == 0)
    load_run(run, problem.right + k * delta.channels + channel, RIGHT_RUN);
  else
    load_channels(run, RIGHT_RUN, delta, problem.right, problem.right_offsets, k / (K_SIZE / BATCH),
                  k / delta.columns % delta.rows, k % delta.columns, channel);
}

FUNCTION void deliver_window(const Problem problem, const Epilogue epilogue, int row, int column, const float* sums) {
  const int ky = row / (KERNEL_X * CHANNELS), kx = row / CHANNELS % KERNEL_X;
  epilogue.output[WEIGHT_AT(problem.group, ky, kx, row % CHANNELS, column)] = sums[0];
}

#include "gpu/tiles.cl"
