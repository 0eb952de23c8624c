// Shuffles on a square of WIDTH vectors. Both deal the even and the odd lanes apart, log2(WIDTH) times over.

#include "vectors.cl"

#define PASSES (WIDTH == 16 ? 4 : WIDTH == 8 ? 3 : 2)
#define DEALT(vector, square, i, lanes) ((vector)(square[2 * (i)].lanes, square[2 * (i) + 1].lanes))

#define TRANSPOSE(vector, square) UNROLLED(pass, PASSES) {                                           \
  vector dealt[WIDTH];                                                                               \
  UNROLLED(i, WIDTH / 2)                                                                             \
    dealt[i] = DEALT(vector, square, i, even), dealt[i + WIDTH / 2] = DEALT(vector, square, i, odd); \
  UNROLLED(i, WIDTH) square[i] = dealt[i];                                                           \
}

FUNCTION void transpose(vec square[WIDTH]) { TRANSPOSE(vec, square) }

// Lane i of the result is the sum of the lanes of square[i]. It overwrites the square.
FUNCTION vec sums_of_rows(vec square[WIDTH]) {
  UNROLLED(pass, PASSES) UNROLLED(i, WIDTH / 2)
    if (i < WIDTH / 2 >> pass) square[i] = DEALT(vec, square, i, even) + DEALT(vec, square, i, odd);
  return square[0];
}
