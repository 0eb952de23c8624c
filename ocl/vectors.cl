// `vec` and `ivec` hold WIDTH floats or ints: a SIMD register in CPU shapes, and one number in GPU shapes.
// Arithmetic, comparisons and `?:` work on both, lane by lane, so one kernel text serves both.

#if WIDTH == 1
typedef float vec;
typedef int ivec;
typedef vec loose_vec;
typedef ivec loose_ivec;
#define LANE_NUMBERS 0
#else
#if WIDTH == 4
typedef float4 vec;
typedef int4 ivec;
#define LANE_NUMBERS ((ivec)(0, 1, 2, 3))
#elif WIDTH == 8
typedef float8 vec;
typedef int8 ivec;
#define LANE_NUMBERS ((ivec)(0, 1, 2, 3, 4, 5, 6, 7))
#else
typedef float16 vec;
typedef int16 ivec;
#define LANE_NUMBERS ((ivec)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
#endif
// These compile to one unaligned move, which vload doesn't on every driver.
typedef vec loose_vec __attribute__((aligned(4)));
typedef ivec loose_ivec __attribute__((aligned(4)));
#endif

#define VECTORS(length) CEIL_DIV(length, WIDTH)

typedef union { vec all; float lane[WIDTH]; } Floats;
typedef union { ivec all; int lane[WIDTH]; } Ints;

// load and store move a whole vector. load_row and store_row move the one at `at` in a row of `length` numbers,
// where `at` is a multiple of WIDTH. They stop at the row's end, and the lanes past it read as zero.
#define DEFINE_ACCESS(suffix, number, vector, Lanes)                                                \
  FUNCTION vector load##suffix(GLOBAL const number* from) { return *(GLOBAL const loose_##vector*)from; } \
  FUNCTION void store##suffix(GLOBAL number* to, vector value) { *(GLOBAL loose_##vector*)to = value; }   \
  FUNCTION vector load_row##suffix(GLOBAL const number* row, int at, int length) {                  \
    if (length % WIDTH == 0 || (length > WIDTH && at + WIDTH <= length)) return load##suffix(row + at); \
    Lanes tail;                                                                                     \
    UNROLLED(i, WIDTH) tail.lane[i] = i < length % WIDTH ? row[at + i] : 0;                         \
    return tail.all;                                                                                \
  }                                                                                                 \
  FUNCTION void store_row##suffix(GLOBAL number* row, int at, int length, vector value) {           \
    if (length % WIDTH == 0 || (length > WIDTH && at + WIDTH <= length)) {                          \
      store##suffix(row + at, value);                                                               \
    } else {                                                                                        \
      Lanes tail;                                                                                   \
      tail.all = value;                                                                             \
      UNROLLED(i, WIDTH) if (i < length % WIDTH) row[at + i] = tail.lane[i];                        \
    }                                                                                               \
  }

DEFINE_ACCESS(, float, vec, Floats)
DEFINE_ACCESS(_ints, int, ivec, Ints)

FUNCTION float sum_of_lanes(vec value) {
#if WIDTH == 1
  return value;
#else
#if WIDTH == 16
  const float8 eight = value.lo + value.hi;
  const float4 four = eight.lo + eight.hi;
#elif WIDTH == 8
  const float4 four = value.lo + value.hi;
#else
  const float4 four = value;
#endif
  const float2 two = four.lo + four.hi;
  return two.x + two.y;
#endif
}
