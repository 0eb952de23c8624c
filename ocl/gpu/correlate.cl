// Convolution, its input gradient and deconvolution, as a matrix product whose left side is never built.
// Correlation in veles_lite/compiler/products/geometry.py gives the formula and the constants.
//
// A row is a target pixel, ordered so that the WINDOW pixels of a pooling window follow each other; there are
// WINDOWS_Y × WINDOWS_X windows. K is (TAPS_Y, TAPS_X, CHANNELS), and a column is a filter.
// There is a problem for each group and, with UP > 1, for each phase of the target's pixels. A phase meets only
// every TAP_STEP-th tap of the kernel.

#include "gpu/operands.cl"

typedef struct { int sample, y, x; } Pixel;

FUNCTION Pixel pixel_of(const Problem problem, uint row) {
  const uint window = row / WINDOW, rows = WINDOW / WINDOW_COLUMNS;
  const int y = window / WINDOWS_X % WINDOWS_Y * rows + row % WINDOW / WINDOW_COLUMNS;
  const int x = window % WINDOWS_X * WINDOW_COLUMNS + row % WINDOW_COLUMNS;
  const int sample = window / (WINDOWS_Y * WINDOWS_X);
  const Pixel pixel = {sample, y * UP_Y + problem.phase_y, x * UP_X + problem.phase_x};
  return pixel;
}

// The first tap that lands on a source cell, or `taps` if none does.
FUNCTION int first_tap(int phase, int taps, int tap_step, int up, int dilation, int padding) {
  for (int tap = 0; tap < tap_step; tap++)
    if ((phase + tap * dilation - padding) % up == 0) return tap;
  return taps;
}

#define FIRST_TAP(AXIS, phase) \
  first_tap(phase, KERNEL_##AXIS, TAP_STEP_##AXIS, UP_##AXIS, DILATION_##AXIS, PADDING_##AXIS)
#define TAP_Y(problem, k) (FIRST_TAP(Y, problem.phase_y) + (k) / (TAPS_X * CHANNELS) * TAP_STEP_Y)
#define TAP_X(problem, k) (FIRST_TAP(X, problem.phase_x) + (k) / CHANNELS % TAPS_X * TAP_STEP_X)

FUNCTION Problem set_up(Problem problem, int index, GLOBAL const int* live) {
  problem.group = index / (UP_Y * UP_X);
  problem.phase_y = index / UP_X % UP_Y;
  problem.phase_x = index % UP_X;
  problem.k_size = CEIL_DIV(max(0, KERNEL_Y - FIRST_TAP(Y, problem.phase_y)), TAP_STEP_Y) * TAPS_X * CHANNELS;
  return problem;
}

// Where a pixel's first tap lands in the source, and how much further each of its next taps does.
#define FIRST_CELL(AXIS, target, phase) \
  (((target) * STRIDE_##AXIS + FIRST_TAP(AXIS, phase) * DILATION_##AXIS - PADDING_##AXIS) / UP_##AXIS)
#define CELL_STEP(AXIS) (TAP_STEP_##AXIS * DILATION_##AXIS / UP_##AXIS)

FUNCTION Place left_place(const Problem problem, uint row, uint k) {
  const Image source = SOURCE;
  const Pixel pixel = pixel_of(problem, row);
  Place place = place_in(source, pixel.sample, FIRST_CELL(Y, pixel.y, problem.phase_y),
                         FIRST_CELL(X, pixel.x, problem.phase_x), k / (TAPS_X * CHANNELS) * CELL_STEP(Y),
                         k / CHANNELS % TAPS_X * CELL_STEP(X), problem.group * CHANNELS + k % CHANNELS);
  if (UP_X > 1) place.exists &= TAP_X(problem, k) < KERNEL_X;
  return place;
}

FUNCTION Place right_place(const Problem problem, uint column, uint k) {
  const uint ky = TAP_Y(problem, k), kx = TAP_X(problem, k);
  // Weights in their own order are a plain matrix, which spares each chunk its divisions.
  if (ON_TENSOR_CORES && UP_Y * UP_X == 1 && X_STEP == CHANNELS * CHANNEL_STEP && Y_STEP == KERNEL_X * X_STEP)
    return place_at(true, WEIGHT_AT(problem.group, 0, 0, k, column));
  return place_at(UP_X == 1 || kx < KERNEL_X, WEIGHT_AT(problem.group, ky, kx, k % CHANNELS, column));
}

FUNCTION void deliver_window(const Problem problem, const Epilogue epilogue, int row, int column, const float* sums) {
  const Image image = TARGET;
  if (image.pool_rows == 0 && UP_Y * UP_X == 1) {  // rows are pixels in their own order
    Window window = open_window(epilogue, row * image.channels, problem.group * FILTERS, column);
    consider(epilogue, &window, true, sums[0], row * image.channels);
    close_window(epilogue, window);
    return;
  }
  const Pixel corner = pixel_of(problem, row);
  if (UP_Y * UP_X > 1 && (corner.y >= image.rows || corner.x >= image.columns)) return;
  const int window_y = corner.y / (WINDOW / WINDOW_COLUMNS), window_x = corner.x / WINDOW_COLUMNS;
  const int stored = stored_pixel_start(image, corner.sample, window_y, window_x);
  Window window = open_window(epilogue, stored, problem.group * FILTERS, column);
  UNROLLED(i, WINDOW) {
    const int y = corner.y + i / WINDOW_COLUMNS, x = corner.x + i % WINDOW_COLUMNS;
    if (is_in_image(image, y, x))
      consider(epilogue, &window, i == 0, sums[i], pixel_start(image, corner.sample, y, x));
  }
  close_window(epilogue, window);
}

#include "gpu/tiles.cl"
