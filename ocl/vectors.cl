// `vec` and `ivec` hold WIDTH floats or ints: a SIMD register in CPU shapes, and one number in GPU shapes.
// Arithmetic, comparisons and `?:` work on both, lane by lane, so one kernel text serves both.

#if WIDTH == 1
typedef float vec;
typedef int ivec;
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
#endif

#define VECTORS(length) CEIL_DIV(length, WIDTH)

#define JOIN(a, b) a##b
#define OF_WIDTH(name, width) JOIN(name, width)

#if WIDTH == 1
#define bits_of as_int
#define with_bits as_float
#else
#define bits_of OF_WIDTH(as_int, WIDTH)
#define with_bits OF_WIDTH(as_float, WIDTH)
#endif

typedef union { vec all; float lane[WIDTH]; } Floats;

// load and store move a whole vector. load_row and store_row move the one at `at` in a row of `length` numbers,
// where `at` is a multiple of WIDTH. They stop at the row's end, and the lanes past it read as zero.
#if WIDTH == 1
#define DEFINE_ACCESS(suffix, number, vector)                                                               \
  FUNCTION vector load##suffix(GLOBAL const number* from) { return *from; }                                 \
  FUNCTION void store##suffix(GLOBAL number* to, vector value) { *to = value; }                             \
  FUNCTION vector load_row##suffix(GLOBAL const number* row, int at, int length) { return row[at]; }        \
  FUNCTION void store_row##suffix(GLOBAL number* row, int at, int length, vector value) { row[at] = value; }
#else
// A loose vector may lie anywhere. It compiles to one unaligned move, which vload doesn't on every driver.
#define DEFINE_LOOSE(number, count) typedef number##count loose_##number##count __attribute__((aligned(4)));
// The end of a row moves in pieces of 8, 4, 2 and 1 numbers.
#define FOR_PIECES(move, number) move(number, 8) move(number, 4) move(number, 2)
#define PIECE_AT(count) (length % WIDTH & -2 * count)
#define LOAD_PIECE(number, count) \
  if (length % WIDTH & count) \
    end.of##count[PIECE_AT(count) / count] = *(GLOBAL const loose_##number##count*)(row + at + PIECE_AT(count));
#define STORE_PIECE(number, count) \
  if (length % WIDTH & count) \
    *(GLOBAL loose_##number##count*)(row + at + PIECE_AT(count)) = end.of##count[PIECE_AT(count) / count];
#define WHOLE (length % WIDTH == 0 || (length > WIDTH && at + WIDTH <= length))

#define DEFINE_ACCESS(suffix, number, vector)                                                                \
  FOR_PIECES(DEFINE_LOOSE, number)                                                                           \
  typedef vector loose_##vector __attribute__((aligned(4)));                                                 \
  typedef union {                                                                                            \
    vector all;                                                                                              \
    number##8 of8[CEIL_DIV(WIDTH, 8)];                                                                       \
    number##4 of4[WIDTH / 4];                                                                                \
    number##2 of2[WIDTH / 2];                                                                                \
    number of1[WIDTH];                                                                                       \
  } Pieces##suffix;                                                                                          \
  FUNCTION vector load##suffix(GLOBAL const number* from) { return *(GLOBAL const loose_##vector*)from; }    \
  FUNCTION void store##suffix(GLOBAL number* to, vector value) { *(GLOBAL loose_##vector*)to = value; }      \
  FUNCTION vector load_row##suffix(GLOBAL const number* row, int at, int length) {                           \
    if (WHOLE) return load##suffix(row + at);                                                                \
    Pieces##suffix end;                                                                                      \
    end.all = 0;                                                                                             \
    FOR_PIECES(LOAD_PIECE, number)                                                                           \
    if (length & 1) end.of1[PIECE_AT(1)] = row[at + PIECE_AT(1)];                                            \
    return end.all;                                                                                          \
  }                                                                                                          \
  FUNCTION void store_row##suffix(GLOBAL number* row, int at, int length, vector value) {                    \
    if (WHOLE) {                                                                                             \
      store##suffix(row + at, value);                                                                        \
      return;                                                                                                \
    }                                                                                                        \
    Pieces##suffix end;                                                                                      \
    end.all = value;                                                                                         \
    FOR_PIECES(STORE_PIECE, number)                                                                          \
    if (length & 1) row[at + PIECE_AT(1)] = end.of1[PIECE_AT(1)];                                            \
  }
#endif

DEFINE_ACCESS(, float, vec)
DEFINE_ACCESS(_ints, int, ivec)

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
