// Copies matrices and their right sides into the layout of strips.cl. A step takes one vector.

#include "algebra/strips.cl"

KERNEL into_strips(IN(float) matrices, IN(float) sides, OUT(float) strips) {
  FOR_EACH(step, COUNT * STRIPS * ROWS * (STRIP / WIDTH)) {
    const int at = step * WIDTH, row = at / STRIP % ROWS, strip = at / (STRIP * ROWS) % STRIPS;
    const int matrix = at / (STRIP * ROWS * STRIPS), column = strip * STRIP + at % STRIP;
    GLOBAL const float* own = matrices + matrix * ORDER * ORDER;
    Floats entries;
    entries.all = 0.0f;
    if (row >= ORDER) {
      entries.all = column + LANE_NUMBERS == row ? (vec)(1.0f) : entries.all;
    } else if (CHOLESKY && strip == row / STRIP) {
      ROLLED(i, WIDTH)
        if (column + i < ORDER) entries.lane[i] = own[max(row, column + i) * ORDER + min(row, column + i)];
    } else if (column < (CHOLESKY ? row : ORDER)) {
      entries.all = load_row(own + row * ORDER, column, ORDER);
    } else if (SOLUTION && column >= ROWS && column < ROWS + SIDES) {
      entries.all = load_row(sides + (matrix * ORDER + row) * SIDES, column - ROWS, SIDES);
    }
    store(strips + at, entries.all);
  }
}
