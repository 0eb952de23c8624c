// Max or min pooling: each window's best value, and its flat index in the input. A step makes one output vector.
// With RAGGED, the images are sequences of these `lengths`, and what lies past their ends beats nothing.

#include "pooling/selection.cl"
#include "pooling/window.cl"

KERNEL select_best(IN(float) input, IN(int) lengths, OUT(float) output, OUT(int) offsets) {
  FOR_EACH_NARROW(index) {
    const Place place = place_of(index, NARROW_ROWS, NARROW_COLUMNS);
    vec best = 0.0f;
    ivec best_pixel = 0;
    bool first = true;
    FOR_WINDOW(place, row, column) {
      const int pixel = wide_pixel(place.sample, row, column);
      const vec value = load_row(input + pixel, place.channel, CHANNELS);
      if (RAGGED && !first && column >= lengths[place.sample]) continue;
      const ivec wins = first ? (ivec)(-1) : (ivec)(BEATS(value, best));
      best = wins ? value : best;
      best_pixel = wins ? (ivec)(pixel) : best_pixel;
      first = false;
    }
    const int pixel = narrow_pixel(place.sample, place.y, place.x);
    store_row(output + pixel, place.channel, CHANNELS, best);
    if (STORE_OFFSETS)
      store_row_ints(offsets + pixel, place.channel, CHANNELS, best_pixel + place.channel + LANE_NUMBERS);
  }
}
