// Dropout on (BATCH, FEATURES). The backward pass is the same with the same key, so no mask is stored.
// A value stays if its 24 random bits reach THRESHOLD, and is then multiplied by GAIN. A step handles one vector.

#include "random/bits.cl"
#include "vectors.cl"

#if WIDTH == 1
#define bits_of_lanes(key, counters) ((int)(mix_bits(key, counters) >> 8))
#else
DEFINE_MIXING(_lanes, OF_WIDTH(uint, WIDTH))
#define bits_of_lanes(key, counters) \
  OF_WIDTH(as_int, WIDTH)(mix_bits_lanes(key, OF_WIDTH(as_uint, WIDTH)(counters)) >> 8)
#endif

KERNEL dropout(IN(float) source, IN(int) key, IN(int) live, OUT(float) result) {
  FOR_EACH(index, BATCH * VECTORS(FEATURES)) {
    const int row = index / VECTORS(FEATURES), at = index % VECTORS(FEATURES) * WIDTH;
    vec value = load_row(source + row * FEATURES, at, FEATURES);
    const uint row_key = mix_bits(key[0], live[2] + row);
    if (live[1]) value = bits_of_lanes(row_key, at + LANE_NUMBERS) >= THRESHOLD ? value * GAIN : (vec)(0.0f);
    store_row(result + row * FEATURES, at, FEATURES, value);
  }
}
