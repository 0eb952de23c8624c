// Softmax, cross-entropy and their joint gradient. `input` is (BATCH, FEATURES) and `target` holds a label per row.
// A work-group handles one row. Rows past the live ones get no loss and a zero gradient.

#include "training/tally.cl"

KERNEL cross_entropy(LOSS_PARAMETERS) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  const int row = GROUP_ID;
  GLOBAL const float* scores = input + row * FEATURES;
  const TARGET_TYPE given = target[row];
  const bool is_live = row < live[0], valid = given >= 0 && given < FEATURES && given == (int)given;
  const int label = valid ? (int)given : 0;

  float top = -INFINITY;
  FOR_ROW(i, FEATURES) top = fmax(top, scores[i]);
  top = group_max(top, shared);
  float sum = 0.0f, earlier_tops = 0.0f;
  FOR_ROW(i, FEATURES) {
    sum += exp(scores[i] - top);
    earlier_tops += i < label && scores[i] == top ? 1.0f : 0.0f;
  }
  sum = group_sum(sum, shared);
  earlier_tops = group_sum(earlier_tops, shared);

  const bool counts = is_live && valid;
  FOR_ROW(i, FEATURES)
    gradient[row * FEATURES + i] = counts ? (exp(scores[i] - top) / sum - (i == label ? 1.0f : 0.0f)) / live[0] : 0.0f;
  // Subtracting first keeps the logarithm from vanishing beside large scores.
  const float loss = log(sum) + (top - scores[label]);
  tally(totals, losses, row, counts ? loss : 0.0f, counts && scores[label] == top && earlier_tops == 0.0f,
        is_live && !valid);
}
