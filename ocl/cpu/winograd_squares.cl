// The batch's target pixels, cut into squares of SIDE × SIDE and numbered on across samples; and their way to the
// points.

#include "cpu/stage.cl"
#include "cpu/winograd_points.cl"

#define SQUARES_PER_SAMPLE (SQUARES_DOWN * SQUARES_ACROSS)
// The pixels that a square is the first to read lie so far from its own.
#define NEW_PIXELS (TAPS - 1 - PADDING_Y)

typedef struct { int sample, y, x; } Place;

FUNCTION Place place_of(uint square) {
  const Place place = {square / SQUARES_PER_SAMPLE, square / SQUARES_ACROSS % SQUARES_DOWN * SIDE,
                       square % SQUARES_ACROSS * SIDE};
  return place;
}

// While a chunk is multiplied, memory is idle. So each of so many `turns` prefetches a share of `count` things.
#define FOR_SHARE(i, count, turn, turns) \
  for (uint i = (turn) * (count) / (turns), i##_end = ((turn) + 1) * (count) / (turns); i < i##_end; i++)
#define LINES_OF(floats) CEIL_DIV(floats, LINE_FLOATS)
#define FOR_PIXELS(image, pixel) \
  UNROLLED(i, SIDE * SIDE) for (int pixel = pixel_start(image, 0, i / SIDE, i % SIDE), once = 1; once; once = 0)

// Where a cache line of a square's first pixel starts, `shift` pixels down and to the right. Each pixel has `lines`,
// which are numbered on across the squares.
FUNCTION int line_start(const Image image, int first, uint line, int lines, int shift) {
  const Place place = place_of(first + line / lines);
  return pixel_start(image, place.sample, place.y + shift, place.x + shift) + line % lines * LINE_FLOATS;
}

// A turn's share of `length` channels of `count` squares.
FUNCTION void expect_squares(const Image image, GLOBAL const float* values, int first, int count, int shift, int length,
                             int turn) {
  if (!image.pool_rows && !image.narrow) FOR_SHARE(line, count * LINES_OF(length), turn, POINTS) {
    GLOBAL const float* start = values + line_start(image, first, line, LINES_OF(length), shift);
    FOR_PIXELS(image, pixel) prefetch(start + pixel, 1);
  }
}

FUNCTION void store_transformed(GLOBAL float* points, int point_pitch, vec* square, int side) {
  if (side == SPAN) transform_source(square);
  else evaluate(square, side);
  UNROLLED(i, POINTS) store(points + i * point_pitch, square[i]);
}

FUNCTION void transform_vectors(GLOBAL float* points, int point_pitch, const Image image, GLOBAL const float* values,
                                int start, int side, int vectors) {
  ROLLED(v, vectors) {
    vec square[POINTS];
    UNROLLED(y, side) UNROLLED(x, side)
      square[y * SPAN + x] = load_entries(image, values, start + v * WIDTH, pixel_start(image, 0, y, x), WIDTH);
    store_transformed(points + v * WIDTH, point_pitch, square, side);
  }
}

// A pixel outside the image is loaded from some zeros, which takes no branch and no mask.
FUNCTION void transform_border(GLOBAL float* points, int point_pitch, GLOBAL float* zeros, const Image image,
                               GLOBAL const float* values, int sample, const Patch patch) {
  store(zeros, 0.0f);
  ROLLED(v, patch.pitch / WIDTH) {
    const int at = min(patch.from + v * WIDTH, (patch.length - 1) / WIDTH * WIDTH);
    GLOBAL const float* corner = values + pixel_start(image, sample, patch.top, patch.left) + patch.first + at;
    vec square[POINTS];
    UNROLLED(y, patch.rows) UNROLLED(x, patch.rows) {
      const bool is_inside = ((uint)(patch.top + y) < image.rows) & ((uint)(patch.left + x) < image.columns);
      square[y * SPAN + x] = load(is_inside ? corner + pixel_start(image, 0, y, x) : zeros);
    }
    store_transformed(points + v * WIDTH, point_pitch, square, patch.rows);
  }
}

// Of a source's patch of SPAN × SPAN, or a delta's of SIDE × SIDE. Unless it is staged, its lanes past the last channel
// hold other channels, and the sums of those are dropped.
FUNCTION void transform_patch(GLOBAL float* points, int point_pitch, GLOBAL float* staged, const Image image,
                              GLOBAL const float* values, GLOBAL const int* offsets, int sample, const Patch patch) {
  const int side = patch.rows, first = patch.first + patch.from;
  const int bottom = patch.top + side, right = patch.left + side;
  const int last = pixel_start(image, sample, min(bottom, image.rows) - 1, min(right, image.columns) - 1) + first;
  const bool has_room = image.pool_rows == 0 && last <= pixel_start(image, BATCH, 0, 0) - patch.pitch;
  if (has_room && patch.top >= 0 && patch.left >= 0 && bottom <= image.rows && right <= image.columns) {
    transform_vectors(points, point_pitch, image, values, pixel_start(image, sample, patch.top, patch.left) + first,
                      side, patch.pitch / WIDTH);
  } else if (image.pool_rows == 0 && !image.narrow && (patch.length % WIDTH == 0 || has_room)) {
    transform_border(points, point_pitch, staged, image, values, sample, patch);
  } else {
    const Image copy = {side, side, patch.pitch};
    stage(staged, image, values, offsets, sample, patch);
    transform_vectors(points, point_pitch, copy, staged, 0, side, patch.pitch / WIDTH);
  }
}
