// How gpu/tiles.cl multiplies without tensor cores: each work-item sums its own tile, through K in order.

#include "gpu/slices.cl"
#include "narrow.cl"

// Where in the block a tile's entries lie.
FUNCTION int tile_row(int i) { return LOCAL_ID / ITEMS_ACROSS * TILE_ROWS + i; }
FUNCTION int tile_column(int j) { return (j / QUAD * ITEMS_ACROSS + LOCAL_ID % ITEMS_ACROSS) * QUAD + j % QUAD; }

FUNCTION void multiply_slice(float tile[TILE_COLUMNS][TILE_ROWS], LOCAL const float* lefts, LOCAL const float* rights) {
  UNROLLED(k, SLICE) {
    float column[TILE_ROWS], row[TILE_COLUMNS];
    load_local(column, lefts + k * PITCH(BLOCK_ROWS) + tile_row(0), TILE_ROWS);
    UNROLLED(q, TILE_COLUMNS / QUAD)
      load_local(row + q * QUAD, rights + k * PITCH(BLOCK_COLUMNS) + tile_column(q * QUAD), QUAD);
    UNROLLED(j, TILE_COLUMNS) UNROLLED(i, TILE_ROWS) tile[j][i] += column[i] * row[j];
  }
}
