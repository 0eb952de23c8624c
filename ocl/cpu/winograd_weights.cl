// Packs weights for winograd.cl, as (GROUPS, BLOCKS, POINTS, INNER, LANES). A step takes up to WIDTH channels of one
// vector of filters.

#include "cpu/winograd_taps.cl"

KERNEL winograd_weights(IN(float) weights, OUT(float) packed) {
  FOR_EACH(index, GROUPS * BLOCKS * VECTORS(INNER) * BLOCK_VECTORS) {
    const int vector = index % BLOCK_VECTORS, first = index / BLOCK_VECTORS % VECTORS(INNER) * WIDTH;
    const int block = index / (BLOCK_VECTORS * VECTORS(INNER));
    GLOBAL float* points = packed + (block * POINTS * INNER + first) * LANES + vector * WIDTH;
    transform_taps(points, INNER * LANES, weights, block, vector, first);
  }
}
