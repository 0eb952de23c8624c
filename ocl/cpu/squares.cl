// Shuffles on a square of WIDTH vectors. Both deal the even and the odd lanes apart, log2(WIDTH) times over.

#include "vectors.cl"

#define PASSES (WIDTH == 16 ? 4 : WIDTH == 8 ? 3 : 2)
#define EVENS(square, i) ((vec)(square[2 * (i)].even, square[2 * (i) + 1].even))
#define ODDS(square, i) ((vec)(square[2 * (i)].odd, square[2 * (i) + 1].odd))

FUNCTION void transpose(vec square[WIDTH]) {
  UNROLLED(pass, PASSES) {
    vec dealt[WIDTH];
    UNROLLED(i, WIDTH / 2) dealt[i] = EVENS(square, i), dealt[i + WIDTH / 2] = ODDS(square, i);
    UNROLLED(i, WIDTH) square[i] = dealt[i];
  }
}

// Lane i of the result is the sum of the lanes of square[i]. It overwrites the square.
FUNCTION vec sums_of_rows(vec square[WIDTH]) {
  UNROLLED(pass, PASSES) UNROLLED(i, WIDTH / 2)
    if (i < WIDTH / 2 >> pass) square[i] = EVENS(square, i) + ODDS(square, i);
  return square[0];
}
