// Windows that slide over a wide image, one for each pixel of a narrow image.
//
// Both are (BATCH, rows, columns, CHANNELS), with WIDE_ or NARROW_ ROWS and COLUMNS.
// KERNEL_, STRIDE_, DILATION_ and PADDING_ each come as _Y and _X; the padding is the top and the left one.
// A step makes SPAN neighbouring vectors, which a GPU moves as one.

#include "vectors.cl"

typedef struct { int sample, y, x, channel; } Place;

#define STEPS_PER_PIXEL (VECTORS(CHANNELS) / SPAN)
#define CHANNEL(place, v) (place.channel + (v) * WIDTH)

// The place of the index-th step in a batch of images.
FUNCTION Place place_of(uint index, uint rows, uint columns) {
  const uint pixel = index / STEPS_PER_PIXEL;
  const Place place = {(int)(pixel / (rows * columns)), (int)(pixel / columns % rows), (int)(pixel % columns),
                       (int)(index % STEPS_PER_PIXEL * SPAN * WIDTH)};
  return place;
}

#define FOR_EACH_WIDE(index) FOR_EACH(index, BATCH * WIDE_ROWS * WIDE_COLUMNS * STEPS_PER_PIXEL)
#define FOR_EACH_NARROW(index) FOR_EACH(index, BATCH * NARROW_ROWS * NARROW_COLUMNS * STEPS_PER_PIXEL)

FUNCTION int wide_pixel(int sample, int y, int x) { return ((sample * WIDE_ROWS + y) * WIDE_COLUMNS + x) * CHANNELS; }

FUNCTION int narrow_pixel(int sample, int y, int x) {
  return ((sample * NARROW_ROWS + y) * NARROW_COLUMNS + x) * CHANNELS;
}

// Visits, in reading order, the wide pixels (row, column) in the window of a narrow place.
#define FOR_WINDOW(place, row, column)                                                                      \
  for (int ky = 0, row = place.y * STRIDE_Y - PADDING_Y; ky < KERNEL_Y; ky++, row += DILATION_Y)            \
    for (int kx = 0, column = place.x * STRIDE_X - PADDING_X; kx < KERNEL_X; kx++, column += DILATION_X)    \
      if (row >= 0 && row < WIDE_ROWS && column >= 0 && column < WIDE_COLUMNS)

// Along one axis, the first window that reaches as far as a padded coordinate.
FUNCTION int first_window(int padded, int taps, int stride, int dilation) {
  return CEIL_DIV(max(0, padded - (taps - 1) * dilation), stride);
}

#define FOR_WINDOWS_OVER(padded, window, taps, stride, dilation, count)                                     \
  for (int window = first_window(padded, taps, stride, dilation); \
       window <= min((padded) / stride, count - 1); window++) \
    if (((padded) - window * stride) % dilation == 0)

// Visits the narrow pixels (row, column) whose windows hold a wide place.
#define FOR_COVERING(place, row, column)                                                  \
  FOR_WINDOWS_OVER(place.y + PADDING_Y, row, KERNEL_Y, STRIDE_Y, DILATION_Y, NARROW_ROWS) \
  FOR_WINDOWS_OVER(place.x + PADDING_X, column, KERNEL_X, STRIDE_X, DILATION_X, NARROW_COLUMNS)
