// Average pooling, forward and backward.
// counts_y and counts_x hold, for each window along an axis, how many of its cells count.

#include "pooling/window.cl"

#if !BACKWARD
KERNEL average(IN(float) input, IN(float) counts_y, IN(float) counts_x, OUT(float) output) {
  ALIGNED(float, input) ALIGNED(float, output)
  FOR_EACH_NARROW(index) {
    const Place place = place_of(index, NARROW_ROWS, NARROW_COLUMNS);
    vec sums[SPAN];
    UNROLLED(v, SPAN) sums[v] = 0.0f;
    FOR_WINDOW(place, row, column) UNROLLED(v, SPAN)
      sums[v] += load_row(input + wide_pixel(place.sample, row, column), CHANNEL(place, v), CHANNELS);
    const float count = counts_y[place.y] * counts_x[place.x];
    UNROLLED(v, SPAN) sums[v] /= count;
    UNROLLED(v, SPAN) store_row(output + narrow_pixel(place.sample, place.y, place.x), CHANNEL(place, v), CHANNELS, sums[v]);
  }
}
#else
KERNEL average(IN(float) output_gradient, IN(float) counts_y, IN(float) counts_x, OUT(float) input_gradient) {
  ALIGNED(float, output_gradient) ALIGNED(float, input_gradient)
  FOR_EACH_WIDE(index) {
    const Place place = place_of(index, WIDE_ROWS, WIDE_COLUMNS);
    vec sums[SPAN];
    UNROLLED(v, SPAN) sums[v] = 0.0f;
    FOR_COVERING(place, row, column) {
      const float share = 1.0f / (counts_y[row] * counts_x[column]);
      const int window = narrow_pixel(place.sample, row, column);
      UNROLLED(v, SPAN) sums[v] += share * load_row(output_gradient + window, CHANNEL(place, v), CHANNELS);
    }
    const int pixel = wide_pixel(place.sample, place.y, place.x);
    UNROLLED(v, SPAN) store_row(input_gradient + pixel, CHANNEL(place, v), CHANNELS, sums[v]);
  }
}
#endif
