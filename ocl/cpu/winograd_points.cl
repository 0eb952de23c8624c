// The transforms of Winograd's F(SIDE × SIDE, TAPS × TAPS), which multiplies at SPAN × SPAN points.
//
// Along each axis, they are 0, ±1 and infinity, and with a SPAN of 6 also ±2. All factors are dyadic but the last,
// UNSCALE, which is exact on multiples of 9. So small integers stay exact, and their ties stay ties.
// Each transform works in place, on a square whose rows are SPAN vectors apart.

#include "vectors.cl"

#define SPAN (SIDE + TAPS - 1)
#define POINTS (SPAN * SPAN)
#define UNSCALE (SPAN == 6 ? 1.0f / 9 : 1.0f)
#define LINE(i) line[(i) * step]

// 1 / the product of a point's distances to the others, times 3 if that makes them all dyadic.
FUNCTION float scale_of(int point) {
  if (SPAN == 4) return point == 0 ? -1.0f : point == 3 ? 1.0f : 0.5f;
  return point == 0 ? 0.75f : point < 3 ? -0.5f : point < 5 ? 0.125f : 3.0f;
}

FUNCTION void scale_points(vec* square) {
  UNROLLED(i, POINTS) square[i] *= scale_of(i / SPAN) * scale_of(i % SPAN);
}

FUNCTION void transform_line(vec* line, int step) {
  vec rises[SPAN - 2];
  UNROLLED(i, SPAN - 2) rises[i] = LINE(i + 2) - LINE(i);
#if SPAN == 4
  const vec even = LINE(2), odd = LINE(1);
  LINE(0) = rises[0], LINE(3) = rises[1];
#else
  const vec even = LINE(4) - 4.0f * LINE(2), odd = LINE(3) - 4.0f * LINE(1);
  LINE(0) = rises[2] - 4.0f * rises[0], LINE(5) = rises[3] - 4.0f * rises[1];
  LINE(3) = rises[2] + 2.0f * rises[1], LINE(4) = rises[2] - 2.0f * rises[1];
#endif
  LINE(1) = even + odd, LINE(2) = even - odd;
}

// The values, at the points, of the polynomial with these `count` coefficients.
FUNCTION void evaluate_line(vec* line, int step, int count) {
  vec terms[SPAN];
  UNROLLED(i, count) terms[i] = LINE(i);
  UNROLLED(pair, SPAN / 2 - 1) {
    vec halves[2] = {terms[0], terms[1]};
    UNROLLED(i, count) if (i > 1) halves[i % 2] += (float)(1 << pair * (i & ~1)) * terms[i];
    LINE(2 * pair + 1) = halves[0] + (float)(1 << pair) * halves[1];
    LINE(2 * pair + 2) = halves[0] - (float)(1 << pair) * halves[1];
  }
  LINE(SPAN - 1) = terms[count - 1];
}

// The transpose of evaluate_line.
FUNCTION void collect_line(vec* line, int step, int count) {
  const vec first = LINE(0), last = LINE(SPAN - 1), ones[2] = {LINE(1) + LINE(2), LINE(1) - LINE(2)};
  const vec twos[2] = {LINE(SPAN - 3) + LINE(SPAN - 2), LINE(SPAN - 3) - LINE(SPAN - 2)};
  UNROLLED(i, count) LINE(i) = SPAN == 6 ? ones[i % 2] + (float)(1 << i) * twos[i % 2] : ones[i % 2];
  LINE(0) += first;
  LINE(count - 1) += last;
}

// From SPAN × SPAN source pixels to the points.
FUNCTION void transform_source(vec* square) {
  UNROLLED(y, SPAN) transform_line(square + y * SPAN, 1);
  UNROLLED(x, SPAN) transform_line(square + x, SPAN);
}

// From `count` × `count` taps or deltas to the points.
FUNCTION void evaluate(vec* square, int count) {
  UNROLLED(y, count) evaluate_line(square + y * SPAN, 1, count);
  UNROLLED(x, SPAN) evaluate_line(square + x, SPAN, count);
}

// From the products at the points to `count` × `count` target pixels or taps.
FUNCTION void collect(vec* square, int count) {
  UNROLLED(y, SPAN) collect_line(square + y * SPAN, 1, count);
  UNROLLED(x, count) collect_line(square + x, SPAN, count);
  UNROLLED(y, count) UNROLLED(x, count) square[y * SPAN + x] *= UNSCALE;
}
