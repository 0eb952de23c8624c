// Batch normalization of the columns of (ROWS, COLUMNS), with the activation after it. Each pass has three stages:
// partial sums, their totals, and a step for each vector of the result.
//
// `statistics` is (3, PITCH): the mean in two terms, and 1 / the standard deviation. The batch's own serve in
// training, unless the layer is FROZEN; otherwise the running ones do.

#include "activations/chain_rule.cl"
#include "normalization/column_sums.cl"

#define FROM_BATCH (!FROZEN && live[1])
#define PROBES 16
#define AT(matrix, row, at) load_row(matrix + (row) * COLUMNS, at, COLUMNS)

// Sums are taken around a rough mean, since the squares of values far from zero would swallow their variance.
FUNCTION vec rough_mean(GLOBAL const float* input, GLOBAL const int* live, GLOBAL const int* lengths, int at) {
  vec sum = 0.0f;
  int count = 0;
  ROLLED(probe, PROBES) {
    const int sample = probe * live[0] / PROBES;
    const int row = sample * ROWS_PER_SAMPLE + probe * (RAGGED ? lengths[sample] : ROWS_PER_SAMPLE) / PROBES;
    if (COUNTS(row)) sum += AT(input, row, at), count++;
  }
  return sum / (float)max(1, count);
}

FUNCTION vec standardized(vec x, GLOBAL const float* statistics, int at) {
  return (x - load(statistics + at) - load(statistics + PITCH + at)) * load(statistics + 2 * PITCH + at);
}

#define UNACTIVATED(standard, at) (standard * AT(weights, 0, at) + AT(bias, 0, at))
#define FORWARD_READS IN(float) input, IN(float) statistics, IN(float) weights, IN(float) bias

// The activation is computed again, which costs less than reading its output.
FUNCTION vec through_activation(vec dy, vec x) {
#if ACTIVATED
  const vec factor = slope(x, activate(x));
  return factor == 0.0f ? (vec)(0.0f) : dy * factor;
#else
  return dy;
#endif
}

#if defined(SUM_DEVIATIONS)
KERNEL sum_deviations(IN(float) input, IN(int) live, IN(int) lengths, OUT(float) parts) {
  LOCAL_ARRAY vec shared[GROUP_SIZE];
  Sums sums[SPAN];
  vec centre[SPAN];
  UNROLLED(v, SPAN) sums[v].first = sums[v].second = 0.0f, centre[v] = rough_mean(input, live, lengths, OWN_COLUMN(v));
  if (FROM_BATCH) FOR_OWN_ROWS(row) UNROLLED(v, SPAN) {
    const vec deviation = AT(input, row, OWN_COLUMN(v)) - centre[v];
    sums[v].first += deviation;
    sums[v].second += deviation * deviation;
  }
  UNROLLED(v, SPAN) store_part(parts, v, sums[v], shared);
}
#elif defined(FIND_STATISTICS)
KERNEL find_statistics(IN(float) input, IN(int) live, IN(int) lengths, IN(float) parts, OUT(float) running_mean,
                       OUT(float) running_variance, OUT(float) statistics) {
  FOR_EACH(vector, VECTORS(COLUMNS)) {
    const int at = vector * WIDTH;
    const vec old_mean = AT(running_mean, 0, at), old_variance = AT(running_variance, 0, at);
    vec centre = old_mean, rest = 0.0f, variance = old_variance;
    if (FROM_BATCH) {
      const Sums sums = add_parts(parts, at);
      const float count = rows_counted(live, lengths);
      centre = rough_mean(input, live, lengths, at);
      rest = sums.first / count;
      variance = sums.second / count - rest * rest;
      variance = variance < 0.0f ? (vec)(0.0f) : variance;
      // A single value says nothing of a variance.
      if (count > 1.0f) {
        store_row(running_mean, at, COLUMNS, old_mean + MOMENTUM * (centre + rest - old_mean));
        const vec unbiased = variance * count / (count - 1.0f);
        store_row(running_variance, at, COLUMNS, old_variance + MOMENTUM * (unbiased - old_variance));
      }
    }
    store(statistics + at, centre);
    store(statistics + PITCH + at, rest);
    store(statistics + 2 * PITCH + at, 1.0f / sqrt(variance + EPSILON));
  }
}
#elif defined(STANDARDIZE)
KERNEL standardize(FORWARD_READS, OUT(float) output) {
  FOR_EACH(index, ROWS * VECTORS(COLUMNS)) {
    const int row = index / VECTORS(COLUMNS), at = index % VECTORS(COLUMNS) * WIDTH;
    const vec standard = standardized(AT(input, row, at), statistics, at);
    store_row(output + row * COLUMNS, at, COLUMNS, activate(UNACTIVATED(standard, at)));
  }
}
#elif defined(SUM_GRADIENTS)
KERNEL sum_gradients(FORWARD_READS, IN(float) output_gradient, IN(int) live, IN(int) lengths, OUT(float) parts) {
  LOCAL_ARRAY vec shared[GROUP_SIZE];
  Sums sums[SPAN];
  UNROLLED(v, SPAN) sums[v].first = sums[v].second = 0.0f;
  FOR_OWN_ROWS(row) UNROLLED(v, SPAN) {
    const int at = OWN_COLUMN(v);
    const vec standard = standardized(AT(input, row, at), statistics, at);
    const vec dy = through_activation(AT(output_gradient, row, at), UNACTIVATED(standard, at));
    sums[v].first += dy * standard;
    sums[v].second += dy;
  }
  UNROLLED(v, SPAN) store_part(parts, v, sums[v], shared);
}
#else
// `means` is (2, PITCH), from totals.cl.
KERNEL pass_back(FORWARD_READS, IN(float) output_gradient, IN(int) live, IN(int) lengths, IN(float) means,
                 OUT(float) input_gradient) {
  FOR_EACH(index, ROWS * VECTORS(COLUMNS)) {
    const int row = index / VECTORS(COLUMNS), at = index % VECTORS(COLUMNS) * WIDTH;
    const vec standard = standardized(AT(input, row, at), statistics, at);
    vec dx = through_activation(AT(output_gradient, row, at), UNACTIVATED(standard, at));
    if (FROM_BATCH) dx -= standard * load(means + at) + load(means + PITCH + at);
    dx *= AT(weights, 0, at) * load(statistics + 2 * PITCH + at);
    store_row(input_gradient + row * COLUMNS, at, COLUMNS, COUNTS(row) ? dx : (vec)(0.0f));
  }
}
#endif
