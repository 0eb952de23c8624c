// A group's FILTERS come in BLOCKS of TILE_VECTORS vectors. The last may have fewer, and multiplies only those.

#include "vectors.cl"

#define LAST_VECTORS (VECTORS(FILTERS) - (BLOCKS - 1) * TILE_VECTORS)

// Calls the function with the block's `vectors` as a constant last argument.
#define WITH_VECTORS(function, block, ...)                                                     \
  if (LAST_VECTORS == TILE_VECTORS || block < BLOCKS - 1) function(__VA_ARGS__, TILE_VECTORS); \
  else function(__VA_ARGS__, LAST_VECTORS);
#define FOR_OWN_VECTORS(v) UNROLLED(v, TILE_VECTORS) if (v < vectors)
