// The batch's target pixels, cut into squares of SIDE × SIDE and numbered on across samples; and their way to the
// points.

#include "cpu/stage.cl"
#include "cpu/winograd_points.cl"

#define SQUARES_PER_SAMPLE (SQUARES_DOWN * SQUARES_ACROSS)

typedef struct { int sample, y, x; } Place;

FUNCTION Place place_of(uint square) {
  const Place place = {square / SQUARES_PER_SAMPLE, square / SQUARES_ACROSS % SQUARES_DOWN * SIDE,
                       square % SQUARES_ACROSS * SIDE};
  return place;
}

FUNCTION void transform_vectors(GLOBAL float* points, int point_pitch, const Image image, GLOBAL const float* values,
                                int start, int side, int vectors) {
  ROLLED(v, vectors) {
    vec square[POINTS];
    UNROLLED(y, side) UNROLLED(x, side)
      square[y * SPAN + x] = load_entries(image, values, start + v * WIDTH + pixel_start(image, 0, y, x), 0, WIDTH);
    if (side == SPAN) transform_source(square);
    else evaluate(square, side);
    UNROLLED(i, POINTS) store(points + i * point_pitch, square[i]);
    points += WIDTH;
  }
}

// Of a source's patch of SPAN × SPAN, or a delta's of SIDE × SIDE. One that lies inside a plain image needs no
// staging. Its lanes past the last channel then hold other channels, and the sums of those are dropped.
FUNCTION void transform_patch(GLOBAL float* points, int point_pitch, GLOBAL float* staged, const Image image,
                              GLOBAL const float* values, GLOBAL const int* offsets, int sample, const Patch patch) {
  const int side = patch.rows, first = patch.first + patch.from;
  if (image.pool_rows == 0 && patch.top >= 0 && patch.left >= 0 && patch.top + side <= image.rows &&
      patch.left + side <= image.columns &&
      pixel_start(image, sample, patch.top + side - 1, patch.left + side - 1) + first <=
          pixel_start(image, BATCH, 0, 0) - patch.pitch) {
    transform_vectors(points, point_pitch, image, values, pixel_start(image, sample, patch.top, patch.left) + first,
                      side, patch.pitch / WIDTH);
  } else {
    const Image copy = {side, side, patch.pitch};
    stage(staged, image, values, offsets, sample, patch);
    transform_vectors(points, point_pitch, copy, staged, 0, side, patch.pitch / WIDTH);
  }
}
