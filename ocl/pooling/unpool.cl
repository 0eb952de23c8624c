// Adds each narrow value to the wide cell that its offset names: the backward pass of a selecting pool, and
// depooling where windows don't overlap. A step gathers its wide vectors from the windows that cover it.

#include "pooling/window.cl"

KERNEL unpool(IN(float) narrow, IN(int) offsets, OUT(float) wide) {
  ALIGNED(float, narrow) ALIGNED(int, offsets) ALIGNED(float, wide)
  FOR_EACH_WIDE(index) {
    const Place place = place_of(index, WIDE_ROWS, WIDE_COLUMNS);
    const int pixel = wide_pixel(place.sample, place.y, place.x);
    vec sums[SPAN];
    UNROLLED(v, SPAN) sums[v] = 0.0f;
    FOR_COVERING(place, row, column) UNROLLED(v, SPAN) {
      const int window = narrow_pixel(place.sample, row, column), channel = CHANNEL(place, v);
      const vec value = load_row(narrow + window, channel, CHANNELS);
      const ivec chosen = load_row_ints(offsets + window, channel, CHANNELS) == pixel + channel + LANE_NUMBERS;
      sums[v] += chosen ? value : (vec)(0.0f);
    }
    UNROLLED(v, SPAN) store_row(wide + pixel, CHANNEL(place, v), CHANNELS, sums[v]);
  }
}
