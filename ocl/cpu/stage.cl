// Staging: a work-item copies the patch of an image that it needs into its own scratch memory, where it stays in
// the cache. Zeros around the copy take the place of bounds checks in the loops that multiply.
//
// These functions write whole vectors, front to back, so they may run over by less than one vector.

#include "products/image.cl"

FUNCTION void clear(GLOBAL float* to, int count) {
  ROLLED(i, VECTORS(count)) store(to + i * WIDTH, 0.0f);
}

// The pixels from (top, left) on, and of each the channels from `from` on among the `length` that start at `first`.
// A staged pixel takes `pitch` floats.
typedef struct { int top, left, rows, columns, first, from, length, pitch; } Patch;

FUNCTION void stage(GLOBAL float* staged, const Image image, GLOBAL const float* values, GLOBAL const int* offsets, int sample,
                    const Patch patch) {
  const int begin = clamp(-patch.left, 0, patch.columns), end = clamp(image.columns - patch.left, begin, patch.columns);
  ROLLED(row, patch.rows) {
    GLOBAL float* to = staged + row * patch.columns * patch.pitch;
    const int y = patch.top + row;
    if (y < 0 || y >= image.rows) {
      clear(to, patch.columns * patch.pitch);
      continue;
    }
    clear(to, begin * patch.pitch);
    if (image.pool_rows == 0 && patch.pitch == image.channels && patch.length == image.channels) {
      GLOBAL const float* run = values + pixel_start(image, sample, y, patch.left + begin);
      const int count = (end - begin) * patch.pitch;
      ROLLED(i, VECTORS(count)) store(to + begin * patch.pitch + i * WIDTH, load_row(run, i * WIDTH, count));
    } else {
      ROLLED(i, end - begin) for (int c = 0; c < patch.pitch; c += WIDTH) {
        const int column = begin + i, at = patch.from + c;
        store(to + column * patch.pitch + c,
              at < patch.length
                  ? load_pixel(image, values, offsets, sample, y, patch.left + column, patch.first, at, patch.length)
                  : (vec)(0.0f));
      }
    }
    clear(to + end * patch.pitch, (patch.columns - end) * patch.pitch);
  }
}
