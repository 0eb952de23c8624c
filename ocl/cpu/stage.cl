// Staging: a work-item copies the patch of an image that it needs into its own scratch memory, where it stays in
// the cache. Zeros around the copy take the place of bounds checks in the loops that multiply.
//
// These functions write whole vectors, front to back, so they may run over by less than one vector.

#include "narrow.cl"
#include "products/image.cl"

#define LINE_FLOATS 16

FUNCTION void fill(GLOBAL float* to, int count, float value) {
  ROLLED(i, VECTORS(count)) store(to + i * WIDTH, value);
}

FUNCTION void clear(GLOBAL float* to, int count) { fill(to, count, 0.0f); }

// As load_row, from the entry `start` of a plain image on.
FUNCTION vec load_entries(const Image image, GLOBAL const float* values, int start, int at, int length) {
  return image.narrow ? load_row_bfloat16((GLOBAL const short*)values + start, at, length)
                      : load_row(values + start, at, length);
}

// The pixels from (top, left) on, and of each the channels from `from` on among the `length` that start at `first`.
// A staged pixel takes `pitch` floats.
typedef struct { int top, left, rows, columns, first, from, length, pitch; } Patch;

// Columns `begin` to `end` of a pooled image's row, loading each window once. `row` points at column 0.
FUNCTION void unpool_row(GLOBAL float* row, const Image image, GLOBAL const float* values, GLOBAL const int* offsets,
                         int sample, int y, const Patch patch, int begin, int end) {
  const int step = max(1, image.pool_columns);
  const int vectors = patch.pitch / WIDTH;
  for (int window = begin / step; window < CEIL_DIV(end, step); window++) for (int v = 0; v < vectors; v++) {
    const int at = patch.from + v * WIDTH;
    const int stored = stored_pixel_start(image, sample, y / max(1, image.pool_rows), window) + patch.first;
    vec value = 0.0f;
    ivec offset = 0;
    if (at < patch.length && window < image.stored_columns) {
      value = load_row(values + stored, at, patch.length);
      offset = load_row_ints(offsets + stored, at, patch.length) - LANE_NUMBERS;
    }
    UNROLLED(j, step) {
      const int x = window * step + j;
      if ((begin % step == 0 || x >= begin) && (end % step == 0 || x < end))
        store(row + x * patch.pitch + v * WIDTH,
              offset == pixel_start(image, sample, y, x) + patch.first + at ? value : (vec)(0.0f));
    }
  }
}

FUNCTION void stage(GLOBAL float* staged, const Image image, GLOBAL const float* values, GLOBAL const int* offsets,
                    int sample, const Patch patch) {
  const int begin = clamp(-patch.left, 0, patch.columns), end = clamp(image.columns - patch.left, begin, patch.columns);
  const float padding = image.bytes ? as_float((offsets[sample] & 255) * 0x01010101u) : 0.0f;
  ROLLED(row, patch.rows) {
    GLOBAL float* to = staged + row * patch.columns * patch.pitch;
    const int y = patch.top + row;
    if (y < 0 || y >= image.rows) {
      fill(to, patch.columns * patch.pitch, padding);
      continue;
    }
    fill(to, begin * patch.pitch, padding);
    if (image.pool_rows == 0 && patch.pitch == image.channels && patch.length == image.channels) {
      const int start = pixel_start(image, sample, y, patch.left + begin), count = (end - begin) * patch.pitch;
      ROLLED(i, VECTORS(count))
        store(to + begin * patch.pitch + i * WIDTH, load_entries(image, values, start, i * WIDTH, count));
    } else if (image.pool_rows != 0 && patch.pitch % WIDTH == 0 && y / max(1, image.pool_rows) < image.stored_rows) {
      unpool_row(to - patch.left * patch.pitch, image, values, offsets, sample, y, patch,
                 patch.left + begin, patch.left + end);
    } else {
      ROLLED(i, end - begin) for (int c = 0; c < patch.pitch; c += WIDTH) {
        const int x = patch.left + begin + i, at = patch.from + c;
        vec value = 0.0f;
        if (at < patch.length)
          value = image.pool_rows
                      ? load_pixel(image, values, offsets, sample, y, x, patch.first, at, patch.length)
                      : load_entries(image, values, pixel_start(image, sample, y, x) + patch.first, at, patch.length);
        store(to + (begin + i) * patch.pitch + c, value);
      }
    }
    fill(to + end * patch.pitch, (patch.columns - end) * patch.pitch, padding);
  }
}
