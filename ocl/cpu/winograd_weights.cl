// Packs 3×3 weights for winograd.cl: the 3×3 taps of (GROUPS, BLOCKS, 3, 3, INNER, LANES) become 4×4 points.
// A step transforms the taps of one vector of filters and one channel.

#include "products/packing.cl"

#define TAP_VECTORS (INNER * LANES / WIDTH)
#define TO_POINTS(a, b, c) {a, 0.5f * (a + c + b), 0.5f * (a + c - b), c}

KERNEL winograd_weights(IN(float) weights, OUT(float) packed) {
  FOR_EACH(index, GROUPS * BLOCKS * TAP_VECTORS) {
    const int block = index / TAP_VECTORS, vector = index % TAP_VECTORS;
    vec taps[3][3], rows[3][4];
    ROLLED(tap, 9) taps[tap / 3][tap % 3] = load_line(weights, line_of((block * 9 + tap) * TAP_VECTORS + vector));
    UNROLLED(y, 3) {
      const vec line[4] = TO_POINTS(taps[y][0], taps[y][1], taps[y][2]);
      UNROLLED(x, 4) rows[y][x] = line[x];
    }
    UNROLLED(x, 4) {
      const vec line[4] = TO_POINTS(rows[0][x], rows[1][x], rows[2][x]);
      UNROLLED(y, 4) store(packed + ((block * 16 + 4 * y + x) * TAP_VECTORS + vector) * WIDTH, line[y]);
    }
  }
}
