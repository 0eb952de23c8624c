// Eliminates within one strip, with partial pivoting, and leaves the factors under its diagonal. See strips.cl.
// A work-group takes a matrix, and its work-items share the rows. `swaps` is (COUNT, ROWS): where each pivot was.

#include "algebra/strips.cl"
#include "reduce.cl"

FUNCTION void eliminate(GLOBAL float* strips, GLOBAL int* swaps, LOCAL float* shared, int matrix, int top) {
  GLOBAL float* strip = ENTRY_AT(matrix, 0, top);
  float largest = -1.0f;
  int best = top;
  for (int row = top + LOCAL_ID; !CHOLESKY && row < ORDER; row += GROUP_SIZE)
    if (fabs(strip[row * STRIP]) > largest) largest = fabs(strip[row * STRIP]), best = row;
  ROLLED(c, min(STRIP, ORDER - top)) {
    const int diagonal = top + c;
#if !CHOLESKY
    const float overall = group_max(largest, shared);
    const int chosen = (int)-group_max(largest == overall ? (float)-best : -INFINITY, shared);
    if (LOCAL_ID == 0) swaps[matrix * ROWS + diagonal] = chosen;
    for (int at = LOCAL_ID * WIDTH; at < STRIP; at += GROUP_SIZE * WIDTH) {
      const vec upper = load(strip + diagonal * STRIP + at), lower = load(strip + chosen * STRIP + at);
      store(strip + diagonal * STRIP + at, lower);
      store(strip + chosen * STRIP + at, upper);
    }
    BARRIER();
#endif
    vec pivots[STRIP / WIDTH];
    UNROLLED(v, STRIP / WIDTH) pivots[v] = load(strip + diagonal * STRIP + v * WIDTH);
    const float pivot = strip[diagonal * STRIP + c];
    const int next = min(c + 1, STRIP - 1);
    const float beside = strip[diagonal * STRIP + next];
    largest = -1.0f, best = diagonal + 1;
    for (int row = diagonal + 1 + LOCAL_ID; row < ORDER; row += GROUP_SIZE) {
      GLOBAL float* own = strip + row * STRIP;
      const float factor = own[c] / (pivot == 0.0f ? 1.0f : pivot);  // a zero has only zeros under it
      const float candidate = fabs(own[next] - factor * beside);
      if (!CHOLESKY && candidate > largest) largest = candidate, best = row;
      UNROLLED(v, STRIP / WIDTH) {
        const vec entries = load(own + v * WIDTH), kept = v * WIDTH + LANE_NUMBERS == c ? (vec)(factor) : entries;
        store(own + v * WIDTH, v * WIDTH + LANE_NUMBERS > c ? entries - factor * pivots[v] : kept);
      }
    }
    BARRIER();
  }
}

KERNEL panel(IN(int) panel, OUT(float) strips, OUT(int) swaps) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  FOR_TEAMS(matrix, COUNT) eliminate(strips, swaps, shared, matrix, panel[0] * STRIP);
}
