// Where the first NaN, or else the first LARGEST or smallest value, lies in each part of each row of (ROWS, LENGTH).
//
// A step takes one part of PART values. Each lane notes the block of four vectors in which it met its best value, and
// only the winning block is read again. With PARTS > 1 it also writes the `winners`. A second launch goes over those,
// and with LOOKS_UP gives the `earlier` place of each row's winner.

#include "folds.cl"
#include "vectors.cl"

#define PARTS CEIL_DIV(LENGTH, PART)
#define BLOCK 4
#define BEATS(a, b) (LARGEST ? (a) > (b) : (a) < (b))
#define BETTER(a, b) (BEATS(b, a) ? (b) : (a))
#define EARLIER(a, b) ((b) < (a) ? (b) : (a))
// A vector that would pass the row's end overlaps the one before it.
#define PLACE(block, v) min((block) + (v) * WIDTH, LENGTH - WIDTH)

FUNCTION int scan(GLOBAL const float* row, int first, int end) {
  int best = first;
  for (int at = first + 1; at < end && row[best] == row[best]; at++)
    if (BEATS(row[at], row[best]) || row[at] != row[at]) best = at;
  return best;
}

FUNCTION int find(GLOBAL const float* row, int first, int end) {
  vec best = load(row + PLACE(first, 0));
  ivec blocks = first, nans = 0;
  for (int block = first; block < end; block += BLOCK * WIDTH) {
    vec own = load(row + PLACE(block, 0));
    UNROLLED(v, BLOCK) {
      const vec value = load(row + PLACE(block, v));
      nans |= value != value;
      own = BETTER(own, value);
    }
    blocks = BEATS(own, best) ? (ivec)(block) : blocks;
    best = BETTER(best, own);
  }
  vec top = best;
  FOLD(BETTER, top)
  blocks = nans ? (ivec)(-1) : best == top ? blocks : (ivec)(LENGTH);
  FOLD(EARLIER, blocks)
  if (blocks.s0 < 0) return scan(row, first, end);
  ivec places = LENGTH;
  UNROLLED(v, BLOCK) {
    const int at = PLACE((int)blocks.s0, v);
    const ivec own = load(row + at) == top ? at + LANE_NUMBERS : (ivec)(LENGTH);
    places = EARLIER(places, own);
  }
  FOLD(EARLIER, places)
  return places.s0;
}

KERNEL first_extreme(IN(float) values, IN(int) earlier, OUT(float) winners, OUT(int) places) {
  FOR_EACH(step, ROWS * PARTS) {
    GLOBAL const float* row = values + step / PARTS * LENGTH;
    const int first = step % PARTS * PART, end = first + min(PART, LENGTH - first);
    const int place = LENGTH < WIDTH ? scan(row, first, end) : find(row, first, end);
    if (PARTS > 1) winners[step] = row[place];
    places[step] = LOOKS_UP ? earlier[step * LENGTH + place] : place;
  }
}
