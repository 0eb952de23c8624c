// Adds each narrow value to the wide cell that its offset names: the backward pass of a selecting pool, and
// depooling where windows don't overlap. A step gathers one wide vector from the windows that cover it.

#include "pooling/window.cl"

KERNEL unpool(IN(float) narrow, IN(int) offsets, OUT(float) wide) {
  FOR_EACH_WIDE(index) {
    const Place place = place_of(index, WIDE_ROWS, WIDE_COLUMNS);
    const int pixel = wide_pixel(place.sample, place.y, place.x);
    const ivec cells = pixel + place.channel + LANE_NUMBERS;
    vec sum = 0.0f;
    FOR_COVERING(place, row, column) {
      const int window = narrow_pixel(place.sample, row, column);
      const ivec chosen = load_row_ints(offsets + window, place.channel, CHANNELS) == cells;
      sum += chosen ? load_row(narrow + window, place.channel, CHANNELS) : (vec)(0.0f);
    }
    store_row(wide + pixel, place.channel, CHANNELS, sum);
  }
}
