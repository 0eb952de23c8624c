// Finishes the panel's rows in the columns to its right: it swaps them, and substitutes through the panel's lower
// triangle. Going BACK, it substitutes the right sides through the upper one. A step takes a vector of columns.

#include "algebra/strips.cl"

KERNEL triangle(IN(int) panel, IN(int) swaps, OUT(float) strips) {
  const int top = panel[0] * STRIP, rows = min(STRIP, ORDER - top), left = BACK ? ROWS : top + STRIP;
  const int vectors = VECTORS(ROWS + SIDES - left);
  FOR_EACH(step, COUNT * vectors) {
    const int matrix = step / vectors, column = left + step % vectors * WIDTH;
    GLOBAL const float* block = ENTRY_AT(matrix, top, top);
    GLOBAL float* own = ENTRY_AT(matrix, top, column);
#if CHOLESKY
    ROLLED(c, rows) UNROLLED(i, WIDTH)
      own[c * STRIP + i] = block[(column + i - top) * STRIP + c] * block[c * STRIP + c];
#elif BACK
    for (int c = rows - 1; c >= 0; c--) {
      const vec x = load(own + c * STRIP) / block[c * STRIP + c];
      store(own + c * STRIP, x);
      for (int row = 0; row < c; row++) store(own + row * STRIP, load(own + row * STRIP) - block[row * STRIP + c] * x);
    }
#else
    ROLLED(c, rows) {
      GLOBAL float* other = own + (swaps[matrix * ROWS + top + c] - top) * STRIP;
      const vec upper = load(own + c * STRIP);
      store(own + c * STRIP, load(other));
      store(other, upper);
    }
    ROLLED(c, rows) {
      const vec x = load(own + c * STRIP);
      for (int row = c + 1; row < rows; row++)
        store(own + row * STRIP, load(own + row * STRIP) - block[row * STRIP + c] * x);
    }
#endif
  }
}
