// A slice of an operand in local memory, for gpu/tiles.cl: SLICE rows along K, each PITCH words apart.

#define BLOCK_ROWS (ITEMS_DOWN * TILE_ROWS)
#define BLOCK_COLUMNS (ITEMS_ACROSS * TILE_COLUMNS)
// The pitch keeps fours aligned, and starts 8 neighbouring rows in 8 different fours of the 32 memory banks.
#define PITCH(outer) (CEIL_DIV(outer, 8) * 8 + 4)
// So many of a work-item's columns are neighbours, which move as one vector.
#define QUAD (TILE_COLUMNS < 4 ? TILE_COLUMNS : 4)

FUNCTION void load_local(float* to, LOCAL const float* from, int count) {
  if (count % 4 == 0) {
    UNROLLED(i, count / 4) {
      const float4 four = ((LOCAL const float4*)from)[i];
      to[4 * i] = four.x, to[4 * i + 1] = four.y, to[4 * i + 2] = four.z, to[4 * i + 3] = four.w;
    }
  } else {
    UNROLLED(i, count) to[i] = from[i];
  }
}
