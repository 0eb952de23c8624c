// Each row of (ROWS, COLUMNS) times `factors`, and unless BACKWARD plus `offsets`. A step handles one vector.

#include "vectors.cl"

KERNEL affine(IN(float) source, IN(float) factors, IN(float) offsets, OUT(float) result) {
  FOR_EACH(index, ROWS * VECTORS(COLUMNS)) {
    const int start = index / VECTORS(COLUMNS) * COLUMNS, at = index % VECTORS(COLUMNS) * WIDTH;
    const vec scaled = load_row(source + start, at, COLUMNS) * load_row(factors, at, COLUMNS);
    store_row(result + start, at, COLUMNS, BACKWARD ? scaled : scaled + load_row(offsets, at, COLUMNS));
  }
}
