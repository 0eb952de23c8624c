// Pooling over all CELLS of each sample of (BATCH, CELLS, CHANNELS), or with RAGGED over the first lengths[sample].
// It selects by RANK(x) if that is defined, and otherwise averages. A step makes one vector.

#include "pooling/selection.cl"

#define CELLS_OF(sample) (RAGGED ? lengths[sample] : CELLS)

KERNEL gather(IN(float) input, IN(int) lengths, OUT(float) output, OUT(int) offsets) {
  FOR_EACH(index, BATCH * VECTORS(CHANNELS)) {
    const int sample = index / VECTORS(CHANNELS), at = index % VECTORS(CHANNELS) * WIDTH;
    const int first = sample * CELLS * CHANNELS, count = CELLS_OF(sample);
    vec result = load_row(input + first, at, CHANNELS);
#ifdef RANK
    ivec best = first;
    for (int cell = 1; cell < count; cell++) {
      const vec value = load_row(input + first + cell * CHANNELS, at, CHANNELS);
      const ivec wins = BEATS(value, result);
      result = wins ? value : result;
      best = wins ? (ivec)(first + cell * CHANNELS) : best;
    }
    store_row_ints(offsets + sample * CHANNELS, at, CHANNELS, best + at + LANE_NUMBERS);
#else
    // In stretches, so that a large image's sum doesn't outgrow its terms.
    for (int start = 1; start < count; start += 256) {
      vec sum = 0.0f;
      for (int cell = start; cell < min(count, start + 256); cell++)
        sum += load_row(input + first + cell * CHANNELS, at, CHANNELS);
      result += sum;
    }
    result /= (float)max(1, count);
#endif
    store_row(output + sample * CHANNELS, at, CHANNELS, result);
  }
}

KERNEL scatter(IN(float) output_gradient, IN(int) lengths, IN(int) offsets, OUT(float) input_gradient) {
  FOR_EACH(index, BATCH * CELLS * VECTORS(CHANNELS)) {
    const int cell = index / VECTORS(CHANNELS), at = index % VECTORS(CHANNELS) * WIDTH, sample = cell / CELLS;
    vec dx = load_row(output_gradient + sample * CHANNELS, at, CHANNELS);
#ifdef RANK
    const ivec chosen = load_row_ints(offsets + sample * CHANNELS, at, CHANNELS) == cell * CHANNELS + at + LANE_NUMBERS;
    dx = chosen ? dx : (vec)(0.0f);
#else
    dx /= (float)max(1, CELLS_OF(sample));
#endif
    store_row(input_gradient + cell * CHANNELS, at, CHANNELS, cell % CELLS < CELLS_OF(sample) ? dx : (vec)(0.0f));
  }
}
