// How gpu/tiles.cl multiplies on tensor cores. A warp is 8 work-items down and 4 across; see mma.cuh.
//
// The rows, columns and K of an instruction may be any of the block's, if both operands agree. They are chosen so
// that every fragment loads in fours with no bank conflict, and a work-item's sums lie in fours both ways.

#include "gpu/slices.cl"
#include "mma.cl"

#define WARP_TOP (LOCAL_ID / 32 / (ITEMS_ACROSS / 4) * 8 * TILE_ROWS)
#define WARP_LEFT (LOCAL_ID / 32 % (ITEMS_ACROSS / 4) * 4 * TILE_COLUMNS)

FUNCTION int tile_row(int i) { return WARP_TOP + i / 4 * 32 + 4 * LANE_GROUP + i % 4; }
FUNCTION int tile_column(int j) { return WARP_LEFT + j / 8 * 32 + 8 * LANE_PLACE + j % 8; }

#define slice_word(first, second) as_float(word_of(first, second))

FUNCTION void multiply_slice(float tile[TILE_COLUMNS][TILE_ROWS], const float* lefts, const float* rights) {
  UNROLLED(step, WORD_ROWS / 8) {
    float a[2][TILE_ROWS], b[2][TILE_COLUMNS / 2];
    UNROLLED(h, 2) {
      const int k = 8 * step + 2 * LANE_PLACE + h;
      UNROLLED(q, TILE_ROWS / 4) load_local(a[h] + 4 * q, lefts + k * PITCH(BLOCK_ROWS) + tile_row(4 * q), 4);
      UNROLLED(q, TILE_COLUMNS / 8)
        load_local(b[h] + 4 * q, rights + k * PITCH(BLOCK_COLUMNS) + WARP_LEFT + 32 * q + 4 * LANE_GROUP, 4);
    }
    UNROLLED(n, TILE_COLUMNS / 2) UNROLLED(m, TILE_ROWS / 2) {
      const int i = 2 * m, j = n / 4 * 8 + n % 4;
      mma(tile[j][i], tile[j + 4][i], tile[j][i + 1], tile[j + 4][i + 1], as_int(a[0][i]), as_int(a[0][i + 1]),
          as_int(a[1][i]), as_int(a[1][i + 1]), as_int(b[0][n]), as_int(b[1][n]));
    }
  }
}
