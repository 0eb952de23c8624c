// The layout of blocked Gaussian elimination. Each of COUNT matrices (ORDER, ORDER) is padded with the identity to
// (ROWS, ROWS), and its right sides (ORDER, SIDES) follow as more columns. All are cut into strips of STRIP columns.
// `panel` holds the number of the strip that is being eliminated. The three kinds of result are those of
// small_systems.cl. For CHOLESKY no rows are swapped, and the blocks above the diagonal only serve as scratch.

#include "vectors.cl"

#define ROWS (CEIL_DIV(ORDER, STRIP) * STRIP)
#define STRIPS (ROWS / STRIP + CEIL_DIV(SIDES, STRIP))
#define ENTRY_AT(matrix, row, column) \
  (strips + (((matrix) * STRIPS + (column) / STRIP) * ROWS + (row)) * STRIP + (column) % STRIP)
