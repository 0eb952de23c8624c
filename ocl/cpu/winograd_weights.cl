// Packs weights for winograd.cl: the taps of (GROUPS, BLOCKS, TAPS, TAPS, INNER, LANES) become POINTS.
// A step transforms the taps of a stretch of channels, or with ALONG_TAPS those of one vector. See products/packing.cl.

#include "cpu/winograd_points.cl"
#include "products/packing.cl"

#define ACROSS (LANES / WIDTH)

// `vector` counts within one point of the block.
FUNCTION void store_points(GLOBAL float* packed, int block, int vector, vec* square) {
  evaluate(square, TAPS);
  scale_points(square);
  UNROLLED(i, POINTS) store(packed + (block * POINTS + i) * INNER * LANES + vector * WIDTH, square[i]);
}

KERNEL winograd_weights(IN(float) weights, OUT(float) packed) {
#if ALONG_TAPS
  FOR_EACH(index, RUNS) {
    vec taps[STRETCHES * STRETCH], square[POINTS];
    UNROLLED(i, STRETCHES) load_stretch(taps + i * STRETCH, weights, run_of(index), i * STRETCH);
    UNROLLED(tap, RUN) square[tap / TAPS * SPAN + tap % TAPS] = taps[RUN_STEP > 0 ? tap : RUN - 1 - tap];
    store_points(packed, index / RUN_STRIDE, index % RUN_STRIDE, square);
  }
#else
  FOR_EACH(index, GROUPS * BLOCKS * STRETCHES) {
    const int block = index / STRETCHES, first = index % STRETCHES * STRETCH;
    vec taps[TAPS * TAPS][STRETCH * ACROSS];
    ROLLED(tap, TAPS * TAPS) ROLLED(v, ACROSS) {
      vec lines[STRETCH];
      load_stretch(lines, weights, (block * TAPS * TAPS + tap) * INNER * ACROSS + v, first);
      UNROLLED(i, STRETCH) taps[tap][i * ACROSS + v] = lines[i];
    }
    ROLLED(vector, min(STRETCH, INNER - first) * ACROSS) {
      vec square[POINTS];
      UNROLLED(y, TAPS) UNROLLED(x, TAPS) square[y * SPAN + x] = taps[y * TAPS + x][vector];
      store_points(packed, block, first * ACROSS + vector, square);
    }
  }
#endif
}
