// The first step of a weighted layer's backward pass: the gradient of its sums, and of its bias.
//
// The arrays are (ROWS, COLUMNS), with ROWS_PER_SAMPLE rows for each sample. `delta` is the output gradient taken
// back through the fused activation, if there is one. `bias_parts` is (PARTS, BIAS_PITCH): column sums over live
// samples. A team handles SPAN neighbouring vectors of columns in one part of the rows. SPAN is 1 unless TEAM is.

#include "activations/chain_rule.cl"
#include "products/columns.cl"

KERNEL delta(IN(float) output_gradient, IN(float) unactivated, IN(float) output, IN(int) live,
             OUT(float) deltas, OUT(float) bias_parts) {
  LOCAL_ARRAY vec shared[GROUP_SIZE];
  const int groups_across = CEIL_DIV(VECTORS(COLUMNS), ACROSS * SPAN), part = GROUP_ID / groups_across;
  const int left = (GROUP_ID % groups_across * ACROSS + LOCAL_ID % ACROSS) * SPAN * WIDTH;
  const int first = part * CEIL_DIV(ROWS, PARTS), end = min(ROWS, first + CEIL_DIV(ROWS, PARTS));
  const int live_rows = live[0] * ROWS_PER_SAMPLE;
  vec sums[SPAN];
  UNROLLED(v, SPAN) sums[v] = 0.0f;
  for (int row = first + MEMBER; row < end; row += TEAM) UNROLLED(v, SPAN) {
    const int at = left + v * WIDTH;
    if (at >= COLUMNS) continue;
    const vec dy = load_row(output_gradient + row * COLUMNS, at, COLUMNS);
    const vec value = chain_rule(dy, unactivated, output, row * COLUMNS, at, COLUMNS);
    if (ACTIVATED) store_row(deltas + row * COLUMNS, at, COLUMNS, value);
    if (row < live_rows) sums[v] += value;
  }
#if BIASED
  UNROLLED(v, SPAN) {
    const vec sum = team_total(sums[v], shared);
    if (MEMBER == 0 && left + v * WIDTH < COLUMNS)
      store_row(bias_parts + part * BIAS_PITCH, left + v * WIDTH, BIAS_PITCH, sum);
  }
#endif
}
