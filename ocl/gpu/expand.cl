// Writes out the image that a pooled operand stands for: see products/image.cl. A step makes four channels of a pixel.

#include "products/image.cl"

KERNEL expand(IN(NUMBER) values, IN(int) offsets, OUT(NUMBER) expanded) {
  ALIGNED(NUMBER, values) ALIGNED(int, offsets) ALIGNED(NUMBER, expanded)
  const Image image = SOURCE;
  FOR_EACH(quad, QUADS) {
    const uint quads = image.channels / 4, pixel = quad / quads, row = pixel / image.columns;
    const int window = window_start(image, row / image.rows, row % image.rows, pixel % image.columns);
    const uint first = 4 * (max(window, 0) / 4 + quad % quads), cell = 4 * quad;
    UNROLLED(i, 4) {
      const NUMBER value = values[first + i];
      expanded[cell + i] = offsets[first + i] == cell + i ? value : 0;
    }
  }
}
