// Packs weights for winograd.cl: the taps of (GROUPS, BLOCKS, TAPS, TAPS, INNER, LANES) become POINTS.
// A step transforms the taps of a stretch of channels. See products/packing.cl.

#include "cpu/winograd_points.cl"
#include "products/packing.cl"

KERNEL winograd_weights(IN(float) weights, OUT(float) packed) {
  FOR_EACH(index, GROUPS * BLOCKS * STRETCHES) {
    const int block = index / STRETCHES, first = index % STRETCHES * STRETCH;
    vec taps[TAPS * TAPS][STRETCH * LANES / WIDTH];
    ROLLED(tap, TAPS * TAPS) ROLLED(v, LANES / WIDTH) {
      vec lines[STRETCH];
      load_stretch(lines, weights, line_of(((block * TAPS * TAPS + tap) * INNER + first) * (LANES / WIDTH) + v), first);
      UNROLLED(i, STRETCH) taps[tap][i * (LANES / WIDTH) + v] = lines[i];
    }
    ROLLED(vector, min(STRETCH, INNER - first) * (LANES / WIDTH)) {
      vec square[POINTS];
      UNROLLED(y, TAPS) UNROLLED(x, TAPS) square[y * SPAN + x] = taps[y * TAPS + x][vector];
      evaluate(square, TAPS);
      scale_points(square);
      UNROLLED(i, POINTS) store(packed + ((block * POINTS + i) * INNER + first) * LANES + vector * WIDTH, square[i]);
    }
  }
}
