// What the losses share. `totals` is (BATCH, 3): for each row of the batch, the sums over a pass of its loss, of
// its right answers and of its bad labels. No two work-groups touch the same row, so nothing is reduced here.

#include "reduce.cl"
#include "vectors.cl"

#define LOSS_PARAMETERS \
  IN(float) input, IN(TARGET_TYPE) target, IN(int) live, OUT(float) totals, OUT(float) losses, OUT(float) gradient

// Work-items take turns through a row of `count` steps.
#define FOR_ROW(i, count) for (int i = LOCAL_ID; i < (count); i += GROUP_SIZE)

FUNCTION void tally(GLOBAL float* totals, GLOBAL float* losses, int row, float loss, bool right, bool bad) {
  if (LOCAL_ID != 0) return;
  losses[row] = loss;
  totals[3 * row] += loss;
  totals[3 * row + 1] += right ? 1.0f : 0.0f;
  totals[3 * row + 2] += bad ? 1.0f : 0.0f;
}
