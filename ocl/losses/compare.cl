// The loss whose file was included before this one, and its gradient. `input` and `target` are (batch, FEATURES).
// With PER_STEP, rows are sequences of these `lengths`, with so many values a step.

#include "losses/tally.cl"
#include "training/convert.cl"

#define VALUES_OF(row) (PER_STEP ? lengths[row] * PER_STEP : FEATURES)
#define IF_COUNTED(value) (counted ? (value) : (vec)(0.0f))

KERNEL compare(IN(float) input, IN(TARGET_TYPE) target, IN(int) live, IN(int) lengths, LOSS_RESULTS) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  const int start = GROUP_ID * FEATURES, count = GROUP_ID < live[0] ? VALUES_OF(GROUP_ID) : 0;
  int in_batch = PER_STEP ? 0 : live[0] * FEATURES;
  if (PER_STEP) for (int row = 0; row < live[0]; row++) in_batch += VALUES_OF(row);
  const float share = 1.0f / max(1, in_batch);
  vec losses = 0.0f, right = 0.0f, bad = 0.0f;
  FOR_VECTORS(at, FEATURES) {
    const vec x = load_row(input + start, at, FEATURES);
    const vec wanted = load_as_floats(TARGET_TYPE, target + start, at, FEATURES);
    const ivec counted = at + LANE_NUMBERS < count;
    losses += IF_COUNTED(loss_of(x, wanted));
    store_row(gradient + start, at, FEATURES, IF_COUNTED(slope(x, wanted) * share));
#if HAS_ACCURACY
    right += IF_COUNTED(is_right(x, wanted));
    bad += IF_COUNTED(is_bad(wanted));
#endif
  }
  Tally tally = {row_sum(losses, shared), (float)count, 0.0f, (float)count, 0.0f};
  if (HAS_ACCURACY) tally.right = row_sum(right, shared), tally.bad = row_sum(bad, shared);
  record(totals, tallies, tally);
}
