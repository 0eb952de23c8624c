// An operand of a convolution: a batch of images, (samples, rows, columns, channels).
//
// A pooled operand is stored small, as values with their flat offsets, and stands for the image that is zero
// everywhere else. Its windows of pool_rows × pool_columns tile that image. A plain one has pool_rows == 0.
// On a CPU, a plain one may be `narrow`, stored in bfloat16, or words of `bytes`, with what pads each sample as its
// offsets.

#include "vectors.cl"

typedef struct {
  int rows, columns, channels, pool_rows, pool_columns, stored_rows, stored_columns, narrow, bytes;
} Image;

FUNCTION int pixel_start(const Image image, int sample, int y, int x) {
  return ((sample * image.rows + y) * image.columns + x) * image.channels;
}

FUNCTION int stored_pixel_start(const Image image, int sample, int y, int x) {
  return ((sample * image.stored_rows + y) * image.stored_columns + x) * image.channels;
}

// Of a pixel in a stored window. Only the last windows of ceil mode hang over the edge.
FUNCTION bool is_in_image(const Image image, int y, int x) {
  return (image.stored_rows * image.pool_rows <= image.rows || y < image.rows) &&
         (image.stored_columns * image.pool_columns <= image.columns || x < image.columns);
}

// Where the stored window that holds a pixel starts, or -1 for a pixel that the pool left over.
FUNCTION int window_start(const Image image, int sample, int y, int x) {
  const int window_y = y / max(1, image.pool_rows), window_x = x / max(1, image.pool_columns);
  if (window_y >= image.stored_rows || window_x >= image.stored_columns) return -1;
  return stored_pixel_start(image, sample, window_y, window_x);
}

// One vector of a pixel inside the image: the one at `at` among the `length` channels from `first` on.
FUNCTION vec load_pixel(const Image image, GLOBAL const float* values, GLOBAL const int* offsets, int sample,
                        int y, int x, int first, int at, int length) {
  const int start = pixel_start(image, sample, y, x) + first;
  if (image.pool_rows == 0) return load_row(values + start, at, length);
  const int window = window_start(image, sample, y, x), stored = window + first;
  if (window < 0) return 0.0f;
  const ivec here = load_row_ints(offsets + stored, at, length) == start + at + LANE_NUMBERS;
  return here ? load_row(values + stored, at, length) : (vec)(0.0f);
}
