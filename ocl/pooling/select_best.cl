// Selecting pools: each window's best value, and its flat index in the input.
// With DRAWN, `draws` has a number from 0 up to 1 for each output, which picks among the values of positive rank, each
// with a chance in proportion to that. With RAGGED, the images are sequences of these `lengths`, and what lies past
// their ends beats nothing.

#include "pooling/selection.cl"
#include "pooling/window.cl"

#define WEIGHT(value) (RANK(value) <= 0.0f ? (vec)(0.0f) : RANK(value))

KERNEL select_best(IN(float) input, IN(float) draws, IN(int) lengths, OUT(float) output, OUT(int) offsets) {
  ALIGNED(float, input) ALIGNED(float, output) ALIGNED(int, offsets)
  FOR_EACH_NARROW(index) {
    const Place place = place_of(index, NARROW_ROWS, NARROW_COLUMNS);
    const int result = narrow_pixel(place.sample, place.y, place.x);
    vec best[SPAN], total[SPAN];
    ivec best_pixel[SPAN];
    UNROLLED(v, SPAN) best[v] = total[v] = 0.0f, best_pixel[v] = 0;
    bool first = true;
#if CPU_SHAPES && STRIDE_Y * STRIDE_X <= 4
    // A CPU foresees several interleaved rows badly.
    UNROLLED(i, STRIDE_Y) UNROLLED(j, STRIDE_X) UNROLLED(v, SPAN) {
      const int later = wide_pixel(place.sample, place.y * STRIDE_Y + i, place.x * STRIDE_X + j + 16);
      prefetch(input + later + CHANNEL(place, v), 1);
    }
#endif
    FOR_WINDOW(place, row, column) {
      if (RAGGED && !first && column >= lengths[place.sample]) continue;
      const int pixel = wide_pixel(place.sample, row, column);
      vec values[SPAN];
      UNROLLED(v, SPAN) values[v] = load_row(input + pixel, CHANNEL(place, v), CHANNELS);
      UNROLLED(v, SPAN) {
        const ivec wins = first ? (ivec)(-1) : (ivec)(BEATS(values[v], best[v]));
        best[v] = wins ? values[v] : best[v];
        best_pixel[v] = wins ? (ivec)(pixel) : best_pixel[v];
        if (DRAWN) total[v] += WEIGHT(values[v]);
      }
      first = false;
    }
#if DRAWN
    UNROLLED(v, SPAN) {
      const vec threshold = load_row(draws + result, CHANNEL(place, v), CHANNELS) * total[v];
      vec before = 0.0f;
      FOR_WINDOW(place, row, column) {
        if (RAGGED && column >= lengths[place.sample]) continue;
        const int pixel = wide_pixel(place.sample, row, column);
        const vec value = load_row(input + pixel, CHANNEL(place, v), CHANNELS), weight = WEIGHT(value);
        const ivec reached = (ivec)(weight > 0.0f && before <= threshold && total[v] < INFINITY);
        best[v] = reached ? value : best[v];
        best_pixel[v] = reached ? (ivec)(pixel) : best_pixel[v];
        before += weight;
      }
    }
#endif
    UNROLLED(v, SPAN) store_row(output + result, CHANNEL(place, v), CHANNELS, best[v]);
    if (STORE_OFFSETS) UNROLLED(v, SPAN)
      store_row_ints(offsets + result, CHANNEL(place, v), CHANNELS, best_pixel[v] + CHANNEL(place, v) + LANE_NUMBERS);
  }
}
