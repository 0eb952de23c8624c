// Selecting pools: each window's best value, and its flat index in the input. A step makes one output vector.
// With DRAWN, `draws` has a number from 0 up to 1 for each output, which picks among the values of positive rank, each
// with a chance in proportion to that. With RAGGED, the images are sequences of these `lengths`, and what lies past
// their ends beats nothing.

#include "pooling/selection.cl"
#include "pooling/window.cl"

#define WEIGHT(value) (RANK(value) <= 0.0f ? (vec)(0.0f) : RANK(value))

KERNEL select_best(IN(float) input, IN(float) draws, IN(int) lengths, OUT(float) output, OUT(int) offsets) {
  FOR_EACH_NARROW(index) {
    const Place place = place_of(index, NARROW_ROWS, NARROW_COLUMNS);
    const int result = narrow_pixel(place.sample, place.y, place.x);
    vec best = 0.0f, total = 0.0f;
    ivec best_pixel = 0;
    bool first = true;
    FOR_WINDOW(place, row, column) {
      const int pixel = wide_pixel(place.sample, row, column);
      const vec value = load_row(input + pixel, place.channel, CHANNELS);
      if (RAGGED && !first && column >= lengths[place.sample]) continue;
      const ivec wins = first ? (ivec)(-1) : (ivec)(BEATS(value, best));
      best = wins ? value : best;
      best_pixel = wins ? (ivec)(pixel) : best_pixel;
      if (DRAWN) total += WEIGHT(value);
      first = false;
    }
#if DRAWN
    const vec threshold = load_row(draws + result, place.channel, CHANNELS) * total;
    vec before = 0.0f;
    FOR_WINDOW(place, row, column) {
      if (RAGGED && column >= lengths[place.sample]) continue;
      const int pixel = wide_pixel(place.sample, row, column);
      const vec value = load_row(input + pixel, place.channel, CHANNELS), weight = WEIGHT(value);
      const ivec reached = (ivec)(weight > 0.0f && before <= threshold && total < INFINITY);
      best = reached ? value : best;
      best_pixel = reached ? (ivec)(pixel) : best_pixel;
      before += weight;
    }
#endif
    store_row(output + result, place.channel, CHANNELS, best);
    if (STORE_OFFSETS)
      store_row_ints(offsets + result, place.channel, CHANNELS, best_pixel + place.channel + LANE_NUMBERS);
  }
}
