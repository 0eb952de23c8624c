// mix_bits, on each lane of a vector.

#include "random/bits.cl"
#include "vectors.cl"

#if WIDTH == 1
FUNCTION int mix_lanes(int key, int counter) { return mix_bits(key, counter); }
#else
#define as_unsigned OF_WIDTH(as_uint, WIDTH)
DEFINE_MIXING(_of_lanes, OF_WIDTH(uint, WIDTH))
FUNCTION ivec mix_lanes(ivec key, ivec counter) {
  return OF_WIDTH(as_int, WIDTH)(mix_bits_of_lanes(as_unsigned(key), as_unsigned(counter)));
}
#endif
