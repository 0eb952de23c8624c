// What the losses share. A work-group handles one row of the batch, and sums its loss, the weight of its terms, its
// right answers, all its answers, and its bad labels. `tallies` gets these five, and `totals` adds them up over a
// pass. No two work-groups touch the same row, so nothing is reduced here. Rows past the live ones get zeros.

#include "rows.cl"

#define LOSS_RESULTS OUT(float) totals, OUT(float) tallies, OUT(float) gradient
#define IN_TEAM(i, count) for (int i = LOCAL_ID; i < (count); i += GROUP_SIZE)

typedef struct { float loss, weight, right, scored, bad; } Tally;

FUNCTION void record(GLOBAL float* totals, GLOBAL float* tallies, const Tally tally) {
  const float sums[5] = {tally.loss, tally.weight, tally.right, tally.scored, tally.bad};
  if (LOCAL_ID == 0) UNROLLED(i, 5) tallies[5 * GROUP_ID + i] = sums[i], totals[5 * GROUP_ID + i] += sums[i];
}
