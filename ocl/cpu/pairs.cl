// Puts two neighbours along K into each word, for words.cl. The matrix has LINES lines of K_SIZE, which are bfloat16
// if NARROW and else floats that are rounded already. START and the _STEP constants say where they lie.
//
// Padding along K is left out (see products/live.cl), and zeros follow the rest.
// `words` is (HALF, LINES) if ACROSS_LINES, and else (LINES, HALF). A step makes one of its rows.

#include "products/live.cl"

#define HALF CEIL_DIV(K_SIZE, 2)
#define ROW (ACROSS_LINES ? LINES : HALF)
#if NARROW
#define STORED ushort
#else
#define STORED uint
#endif

FUNCTION uint entry(GLOBAL const STORED* matrix, GLOBAL const int* live, int line, int k, int k_size) {
  return k < k_size ? matrix[START + line * LINE_STEP + K_AT(k) * K_STEP] >> (NARROW ? 0 : 16) : 0;
}

KERNEL pairs(IN(STORED) matrix, IN(int) live, OUT(uint) words) {
  const int k_size = LIVE_K;
  FOR_EACH(row, ACROSS_LINES ? HALF : LINES) for (int i = 0; i < ROW; i++) {
    const int line = ACROSS_LINES ? i : row, k = 2 * (ACROSS_LINES ? row : i);
    words[row * ROW + i] = entry(matrix, live, line, k, k_size) | entry(matrix, live, line, k + 1, k_size) << 16;
  }
}
