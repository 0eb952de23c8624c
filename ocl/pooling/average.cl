// Average pooling, forward and backward. A step makes one vector.
// counts_y and counts_x hold, for each window along an axis, how many of its cells count.

#include "pooling/window.cl"

#if !BACKWARD
KERNEL average(IN(float) input, IN(float) counts_y, IN(float) counts_x, OUT(float) output) {
  FOR_EACH_NARROW(index) {
    const Place place = place_of(index, NARROW_ROWS, NARROW_COLUMNS);
    vec sum = 0.0f;
    FOR_WINDOW(place, row, column)
      sum += load_row(input + wide_pixel(place.sample, row, column), place.channel, CHANNELS);
    store_row(output + narrow_pixel(place.sample, place.y, place.x), place.channel, CHANNELS,
              sum / (counts_y[place.y] * counts_x[place.x]));
  }
}
#else
KERNEL average(IN(float) output_gradient, IN(float) counts_y, IN(float) counts_x, OUT(float) input_gradient) {
  FOR_EACH_WIDE(index) {
    const Place place = place_of(index, WIDE_ROWS, WIDE_COLUMNS);
    vec sum = 0.0f;
    FOR_COVERING(place, row, column) {
      const vec dy = load_row(output_gradient + narrow_pixel(place.sample, row, column), place.channel, CHANNELS);
      sum += dy / (counts_y[row] * counts_x[column]);
    }
    store_row(input_gradient + wide_pixel(place.sample, place.y, place.x), place.channel, CHANNELS, sum);
  }
}
#endif
