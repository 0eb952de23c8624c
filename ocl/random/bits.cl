// Random bits without a generator: the twin of veles_lite/bits.py.

#define DEFINE_MIXING(suffix, type)                                  \
  FUNCTION type scramble##suffix(type x) {                           \
    x = (x ^ (x >> 16)) * 0x85ebca6bu;                               \
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;                               \
    return x ^ (x >> 16);                                            \
  }                                                                  \
  FUNCTION type mix_bits##suffix(type key, type counter) {           \
    return scramble##suffix(key ^ scramble##suffix(counter + 1u));   \
  }

DEFINE_MIXING(, uint)
