// Numbers of fewer than 32 bits. In memory, a bfloat16 is a short with the upper half of a float.
// load_row_TYPE and store_row_TYPE are like those of vectors.cl, and widen to an ivec, or from bfloat16 to a vec.

#include "vectors.cl"

#if WIDTH == 1
#define DEFINE_NARROW(name, number)                                                                     \
  FUNCTION ivec load_row_##name(GLOBAL const number* row, int at, int length) { return row[at]; }       \
  FUNCTION void store_row_##name(GLOBAL number* row, int at, int length, ivec value) { row[at] = value; }
#else
#define DEFINE_NARROW(name, number)                                                                      \
  typedef number name##_vector __attribute__((ext_vector_type(WIDTH), aligned(1)));                      \
  typedef union { name##_vector all; number lane[WIDTH]; } name##_lanes;                                 \
  FUNCTION ivec load_row_##name(GLOBAL const number* row, int at, int length) {                          \
    name##_lanes found;                                                                                  \
    if (WHOLE) found.all = *(GLOBAL const name##_vector*)(row + at);                                     \
    else UNROLLED(i, WIDTH) found.lane[i] = i < length % WIDTH ? row[at + i] : 0;                        \
    return __builtin_convertvector(found.all, ivec);                                                     \
  }                                                                                                      \
  FUNCTION void store_row_##name(GLOBAL number* row, int at, int length, ivec value) {                   \
    name##_lanes given;                                                                                  \
    given.all = __builtin_convertvector(value, name##_vector);                                           \
    if (WHOLE) *(GLOBAL name##_vector*)(row + at) = given.all;                                           \
    else UNROLLED(i, WIDTH) if (i < length % WIDTH) row[at + i] = given.lane[i];                         \
  }
#endif

DEFINE_NARROW(int8, signed char)
DEFINE_NARROW(uint8, unsigned char)
DEFINE_NARROW(int16, short)
DEFINE_NARROW(uint16, unsigned short)

#define load_row_bool load_row_uint8
#define store_row_bool(row, at, length, value) store_row_uint8(row, at, length, (value) & 1)

#define UPPER_HALF (-0x10000)

// To the nearest, and in a tie to the even one.
FUNCTION vec round_to_bfloat16(vec x) {
  const ivec bits = x != x ? (ivec)(0x7fc00000) : bits_of(x);
  return with_bits(bits + 0x7fff + (bits >> 16 & 1) & UPPER_HALF);
}

// To 10 bits after the point, and in a tie away from zero, as tensor cores do.
FUNCTION vec round_to_tf32(vec x) { return with_bits((x != x ? (ivec)(0x7fc00000) : bits_of(x)) + 0x1000 & -0x2000); }

#define widened(upper) as_float((upper) * 0x10000)

FUNCTION vec load_row_bfloat16(GLOBAL const short* row, int at, int length) {
  return with_bits(load_row_int16(row, at, length) * 0x10000);
}

// The value is rounded already.
FUNCTION void store_row_bfloat16(GLOBAL short* row, int at, int length, vec value) {
  store_row_int16(row, at, length, bits_of(value) >> 16);
}
