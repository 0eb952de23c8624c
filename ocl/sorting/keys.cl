// From a row of LENGTH values to signed integer keys that have their order, and back.
//
// With PLACES, a key has 32 bits of the value above the value's place, which makes the sort stable. Values of 64 bits
// are thus sorted twice: by their lower half, and then, taken in that `order`, by their UPPER one.

#include "vectors.cl"

typedef union { VALUES values; VALUE_BITS bits; VALUE lane[WIDTH]; } Values;
typedef union { ivec all; int lane[WIDTH]; } Places;

#define SIGN_BIT (-LARGEST_BITS - 1)
#define LOWER_HALF ((KEY)0xffffffffu)

// Its own inverse. Floats below zero count backwards.
FUNCTION VALUE_BITS in_signed_order(VALUE_BITS bits) {
  return IS_FLOAT ? (bits < 0 ? bits ^ LARGEST_BITS : bits) : IS_UNSIGNED ? bits ^ SIGN_BIT : bits;
}

FUNCTION KEYS read_keys(GLOBAL const VALUE* row, GLOBAL const int* order, int at) {
  Values found;
#if UPPER
  UNROLLED(lane, WIDTH) found.lane[lane] = row[order[min(at + lane, LENGTH - 1)]];
#else
  found.values = LOAD_VALUES(row, at, LENGTH);
#endif
  VALUE_BITS bits = found.bits;
#if IS_FLOAT
  // Every NaN comes last, and the two zeros keep their places.
  const VALUE_BITS magnitude = bits & LARGEST_BITS;
  bits = magnitude > INFINITY_BITS ? (VALUE_BITS)(LARGEST_BITS) : magnitude == 0 && PLACES ? magnitude : bits;
#endif
  bits = DESCENDING ? ~in_signed_order(bits) : in_signed_order(bits);
  KEYS keys = converted(KEYS, bits);
  const KEYS places = converted(KEYS, at + LANE_NUMBERS);
#if UPPER
  keys = (keys & ~LOWER_HALF) | places;
#elif PLACES
  if (sizeof(VALUE) == 8) keys = (keys & LOWER_HALF) - (LOWER_HALF / 2 + 1);
  keys = keys * (LOWER_HALF + 1) | places;
#endif
  // Compared in 32 bits, since Mesa 22 gets `places < LENGTH` wrong.
  return converted(KEYS, at + LANE_NUMBERS < LENGTH) ? keys : (KEYS)(LARGEST_KEY);
}

FUNCTION void write_result(GLOBAL RESULT* row, GLOBAL const int* order, int at, KEYS keys) {
#if PLACES
  Places places;
  places.all = converted(ivec, keys & LOWER_HALF / 2);
  if (UPPER) UNROLLED(lane, WIDTH) places.lane[lane] = order[min(places.lane[lane], LENGTH - 1)];
  store_row_ints(row, at, LENGTH, places.all);
#else
  Values found;
  found.bits = in_signed_order(DESCENDING ? ~keys : keys);
  STORE_VALUES(row, at, LENGTH, found.values);
#endif
}
