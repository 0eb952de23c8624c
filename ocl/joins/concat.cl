// Joins rows side by side, or in the backward pass takes them apart. `whole` is (ROWS, COLUMNS).
// PARTS(X) lists the narrow matrices as X(number, first column, columns). A step handles one vector of one of them.

#include "vectors.cl"

#if BACKWARD
#define PARAMETER(n, first, columns) , OUT(float) part_##n
#define MOVE(part, whole, at, columns) store_row(part, at, columns, load_row(whole, at, columns))
#else
#define PARAMETER(n, first, columns) IN(float) part_##n,
#define MOVE(part, whole, at, columns) store_row(whole, at, columns, load_row(part, at, columns))
#endif

#define COUNT_VECTORS(n, first, columns) +VECTORS(columns)
#define ROW_VECTORS (0 PARTS(COUNT_VECTORS))
#define MOVE_IF_HERE(n, first, columns)                                                     \
  if (vector >= 0 && vector < VECTORS(columns))                                             \
    MOVE(part_##n + row * columns, whole + row * COLUMNS + first, vector * WIDTH, columns); \
  vector -= VECTORS(columns);

#if BACKWARD
KERNEL concat(IN(float) whole PARTS(PARAMETER)) {
#else
KERNEL concat(PARTS(PARAMETER) OUT(float) whole) {
#endif
  FOR_EACH(index, ROWS * ROW_VECTORS) {
    const int row = index / ROW_VECTORS;
    int vector = index % ROW_VECTORS;
    PARTS(MOVE_IF_HERE)
  }
}
