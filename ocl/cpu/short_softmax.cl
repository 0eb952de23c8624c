// Softmax along each row of (ROWS, COLUMNS), or its LOGARITHM, for rows that would fill little of a vector.
// A step takes WIDTH rows, one on each lane.

#include "vectors.cl"

KERNEL short_softmax(IN(float) input, OUT(float) output) {
  FOR_EACH(step, CEIL_DIV(ROWS, WIDTH)) {
    const int first = step * WIDTH, rows = min(WIDTH, ROWS - first);
    union { vec all; float lane[WIDTH]; } columns[COLUMNS];
    UNROLLED(c, COLUMNS) columns[c].all = 0.0f;
    ROLLED(row, rows) UNROLLED(c, COLUMNS) columns[c].lane[row] = input[(first + row) * COLUMNS + c];
    vec top = -INFINITY, sum = 0.0f;
    UNROLLED(c, COLUMNS) top = fmax(top, columns[c].all);
    UNROLLED(c, COLUMNS) {
      const vec shifted = columns[c].all - top, power = exp(shifted);
      sum += power;
      columns[c].all = LOGARITHM ? shifted : power;
    }
    UNROLLED(c, COLUMNS) columns[c].all = LOGARITHM ? columns[c].all - log(sum) : columns[c].all / sum;
    ROLLED(row, rows) UNROLLED(c, COLUMNS) output[(first + row) * COLUMNS + c] = columns[c].lane[row];
  }
}
