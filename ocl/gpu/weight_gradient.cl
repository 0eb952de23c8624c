// The weight gradient of a correlation with UP == 1, as a matrix product whose left side is never built.
//
// A row is (KERNEL_Y, KERNEL_X, CHANNELS), a column is a filter, and K runs over the target pixels of the
// samples. `left` is the source and `right` the delta, whose Image is DELTA. There is a problem for each group.

#include "gpu/operands.cl"

FUNCTION Problem set_up(Problem problem, int index, GLOBAL const int* live) {
  problem.group = index;
  return problem;
}

FUNCTION Place left_place(const Problem problem, uint row, uint k) {
  const Image source = SOURCE, delta = DELTA;
  const uint down = row / (KERNEL_X * CHANNELS) * DILATION_Y - PADDING_Y;
  const uint across = row / CHANNELS % KERNEL_X * DILATION_X - PADDING_X;
  const uint channel = problem.group * CHANNELS + row % CHANNELS;
  Place place = place_in(source, k / (K_SIZE / BATCH), k / delta.columns % delta.rows * STRIDE_Y,
                         k % delta.columns * STRIDE_X, down, across, channel);
  // Where the source has the delta's pixels, K counts them too.
  if (!LEFT_POOLED && STRIDE_Y * STRIDE_X == 1 && source.rows == delta.rows && source.columns == delta.columns)
    place.at = k * source.channels + ((down * source.columns + across) * source.channels + channel);
  return place;
}

FUNCTION Place right_place(const Problem problem, uint column, uint k) {
  const Image delta = DELTA;
  const uint channel = problem.group * FILTERS + column;
  if (!RIGHT_POOLED) return place_at(true, k * delta.channels + channel);
  return place_in(delta, k / (K_SIZE / BATCH), k / delta.columns % delta.rows, k % delta.columns, 0, 0, channel);
}

FUNCTION void deliver_window(const Problem problem, const Epilogue epilogue, int row, int column, const float* sums) {
  const int ky = row / (KERNEL_X * CHANNELS), kx = row / CHANNELS % KERNEL_X;
  epilogue.output[WEIGHT_AT(problem.group, ky, kx, row % CHANNELS, column)] = sums[0];
}

#include "gpu/tiles.cl"
