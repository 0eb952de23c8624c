// The weights' way to Winograd's points. Their packing is (GROUPS, BLOCKS, TAPS, TAPS, INNER, LANES), where INNER
// counts the channels. See products/packing.cl.

#include "cpu/winograd_points.cl"
#include "products/packing.cl"

#define BLOCK_VECTORS (LANES / WIDTH)

FUNCTION void store_points(GLOBAL float* points, int point_pitch, vec* square) {
  evaluate(square, TAPS);
  scale_points(square);
  UNROLLED(i, POINTS) store(points + i * point_pitch, square[i]);
}

// One vector of a block's filters, for up to WIDTH channels from `first` on. Their `points` lie LANES apart.
FUNCTION void transform_taps(GLOBAL float* points, int point_pitch, GLOBAL const float* weights, int block, int vector,
                             int first) {
  const int start = block * TAPS * TAPS * INNER * BLOCK_VECTORS + vector, count = min(WIDTH, INNER - first);
#if ALONG_TAPS
  ROLLED(c, count) {
    vec taps[STRETCHES * STRETCH], square[POINTS];
    UNROLLED(i, STRETCHES) load_stretch(taps + i * STRETCH, weights, start + (first + c) * BLOCK_VECTORS, i * STRETCH);
    UNROLLED(tap, RUN) square[tap / TAPS * SPAN + tap % TAPS] = taps[RUN_STEP > 0 ? tap : RUN - 1 - tap];
    store_points(points + c * LANES, point_pitch, square);
  }
#elif !IN_SQUARES
  ROLLED(c, count) {
    vec square[POINTS];
    UNROLLED(y, TAPS) UNROLLED(x, TAPS)
      square[y * SPAN + x] = load_line(weights, line_at(block, y, x, first + c, vector));
    store_points(points + c * LANES, point_pitch, square);
  }
#else
  vec taps[TAPS * TAPS][WIDTH];
  ROLLED(tap, TAPS * TAPS) for (int c = 0; c < count; c += STRETCH)
    load_stretch(taps[tap] + c, weights, start + tap * INNER * BLOCK_VECTORS, first + c);
  ROLLED(c, count) {
    vec square[POINTS];
    UNROLLED(y, TAPS) UNROLLED(x, TAPS) square[y * SPAN + x] = taps[y * TAPS + x][c];
    store_points(points + c * LANES, point_pitch, square);
  }
#endif
}
