// Copies the result of an elimination out of the layout of strips.cl. A step takes a vector of a row, or one pivot.

#include "algebra/strips.cl"

#define COLUMNS (SOLUTION ? SIDES : CHOLESKY ? ORDER : 1)

KERNEL out_of_strips(IN(float) strips, IN(int) swaps, OUT(float) result) {
  FOR_EACH(step, COUNT * ORDER * VECTORS(COLUMNS)) {
    const int line = step / VECTORS(COLUMNS), matrix = line / ORDER, row = line % ORDER;
    const int column = step % VECTORS(COLUMNS) * WIDTH;
#if SOLUTION
    store_row(result + line * COLUMNS, column, COLUMNS, load(ENTRY_AT(matrix, row, ROWS + column)));
#elif CHOLESKY
    Floats pivots;
    pivots.all = 0.0f;
    if (column <= row) {
      GLOBAL const float* diagonal = ENTRY_AT(matrix, column, column);
      UNROLLED(i, WIDTH) pivots.lane[i] = diagonal[i * (STRIP + 1)];
      const vec factors = column + LANE_NUMBERS == row ? (vec)(1.0f) : load(ENTRY_AT(matrix, row, column));
      const vec roots = pivots.all > 0.0f ? sqrt(pivots.all) : (vec)(NAN);
      pivots.all = column + LANE_NUMBERS <= row ? factors * roots : (vec)(0.0f);
    }
    store_row(result + line * COLUMNS, column, COLUMNS, pivots.all);
#else
    result[line] = *ENTRY_AT(matrix, row, row) * (swaps[matrix * ROWS + row] == row ? 1.0f : -1.0f);
#endif
  }
}
