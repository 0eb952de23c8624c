// The mean squared error and its gradient. `input` and `target` are (BATCH, FEATURES).
// A work-group handles one row. Rows past the live ones get no loss and a zero gradient.

#include "training/convert.cl"
#include "training/tally.cl"

KERNEL squared_error(LOSS_PARAMETERS) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  const int row = GROUP_ID, start = row * FEATURES;
  const bool is_live = row < live[0];
  const float scale = 2.0f / ((float)live[0] * FEATURES);
  vec squares = 0.0f;
  FOR_ROW(i, VECTORS(FEATURES)) {
    const int at = i * WIDTH;
    const vec wanted = load_as_floats(TARGET_TYPE, target + start, at, FEATURES);
    const vec error = is_live ? load_row(input + start, at, FEATURES) - wanted : (vec)(0.0f);
    squares += error * error;
    store_row(gradient + start, at, FEATURES, error * scale);
  }
  tally(totals, losses, row, group_sum(sum_of_lanes(squares), shared) / FEATURES, false, false);
}
