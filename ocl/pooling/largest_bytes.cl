// Each window's largest bytes, for a CPU. CHANNELS counts words of four, which move as floats.

#include "pooling/window.cl"

typedef BYTE Bytes __attribute__((ext_vector_type(4 * WIDTH)));

KERNEL largest_bytes(IN(float) input, OUT(float) output) {
  FOR_EACH_NARROW(index) {
    const Place place = place_of(index, NARROW_ROWS, NARROW_COLUMNS);
    Bytes best[SPAN];
    UNROLLED(v, SPAN) best[v] = (BYTE)LEAST;
    FOR_WINDOW(place, row, column) UNROLLED(v, SPAN) {
      const vec words = load_row(input + wide_pixel(place.sample, row, column), CHANNEL(place, v), CHANNELS);
      const Bytes bytes = __builtin_astype(words, Bytes);
      best[v] = bytes > best[v] ? bytes : best[v];
    }
    const int result = narrow_pixel(place.sample, place.y, place.x);
    UNROLLED(v, SPAN) store_row(output + result, CHANNEL(place, v), CHANNELS, __builtin_astype(best[v], vec));
  }
}
