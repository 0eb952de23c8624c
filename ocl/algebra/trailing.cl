// Subtracts the panel times its finished rows from all that lies below and right of it. Going BACK, that is the right
// sides above it. A step takes a tile of TILE_ROWS by TILE_VECTORS.

#include "algebra/strips.cl"

#define TILE_COLUMNS (TILE_VECTORS * WIDTH)

KERNEL trailing(IN(int) panel, OUT(float) strips) {
  const int top = panel[0] * STRIP, left = BACK ? ROWS : top + STRIP, first_row = BACK ? 0 : top + STRIP;
  const int down = CEIL_DIV(BACK ? top : ORDER - first_row, TILE_ROWS);
  const int across = CEIL_DIV(ROWS + SIDES - left, TILE_COLUMNS);
  FOR_EACH(step, COUNT * down * across) {
    // A CPU walks down a strip. Neighbours on a GPU take neighbouring columns.
    const int matrix = step / (down * across), tile = step % (down * across);
    const int row = first_row + (CPU_SHAPES ? tile % down : tile / across) * TILE_ROWS;
    const int column = left + (CPU_SHAPES ? tile / down : tile % across) * TILE_COLUMNS;
    if (CHOLESKY && row < column / STRIP * STRIP) continue;
    GLOBAL const float *factors = ENTRY_AT(matrix, row, top), *finished = ENTRY_AT(matrix, top, column);
    GLOBAL float* own = ENTRY_AT(matrix, row, column);
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED(r, TILE_ROWS) UNROLLED(v, TILE_VECTORS) sums[r][v] = 0.0f;
    ROLLED(c, STRIP) UNROLLED(v, TILE_VECTORS) {
      const vec x = load(finished + c * STRIP + v * WIDTH);
      UNROLLED(r, TILE_ROWS) sums[r][v] += factors[r * STRIP + c] * x;
    }
    UNROLLED(r, TILE_ROWS) UNROLLED(v, TILE_VECTORS)
      store(own + r * STRIP + v * WIDTH, load(own + r * STRIP + v * WIDTH) - sums[r][v]);
  }
}
