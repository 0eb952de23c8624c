// What generated statements are written in. veles_lite/compiler/expressions.py generates them.
//
// They compute the vector at `at` in the line whose first entry has the flat index `start`. Floats are a `vec`, and
// ints and all narrower types an `ivec`. The folder numbers/ has the other types' vectors.
// A bool is what a comparison gives: 1 in a number, and -1 in the lanes of a vector.

#include "vectors.cl"

#if WIDTH == 1
#define to_floats(x) ((float)(x))
#define to_ints(x) ((int)(x))
// A compiler may assume that a single int never overflows. The lanes of a vector wrap.
#define wrapping(x) ((uint)(x))
#else
#define to_floats OF_WIDTH(convert_float, WIDTH)
#define to_ints OF_WIDTH(convert_int, WIDTH)
#define wrapping(x) (x)
#endif

#define AMONG_LANES(first, end) ((LANE_NUMBERS >= (first)) & (LANE_NUMBERS < (end)))

// NaN wins in both.
#if CPU_SHAPES
// The sum keeps a compiler from merging the two choices, of which the inner is one instruction.
#define LARGER(a, b) ((b) != (b) ? (b) + (b) : (a) < (b) ? (b) : (a))
#define SMALLER(a, b) ((b) != (b) ? (b) + (b) : (a) > (b) ? (b) : (a))
#else
// Two choices would become branches, across which no loads are merged.
#define LARGER(a, b) (((b) != (b)) | ((a) < (b)) ? (b) : (a))
#define SMALLER(a, b) (((b) != (b)) | ((a) > (b)) ? (b) : (a))
#endif
#define SUM(a, b) ((a) + (b))
#define PRODUCT(a, b) ((a) * (b))
#define SUM_OF_INTS(a, b) (wrapping(a) + (b))
#define PRODUCT_OF_INTS(a, b) (wrapping(a) * (b))
#define SUM_OF_LONGS(a, b) (wrapping_long(a) + (b))
#define PRODUCT_OF_LONGS(a, b) (wrapping_long(a) * (b))
#define EITHER(a, b) ((a) | (b))
#define BOTH(a, b) ((a) & (b))

// Dividing by zero gives zero. That, and the least integer divided by -1, would stop a CPU.
#define DEFINE_FLOOR_QUOTIENT(vector, wrap)                                                   \
  FUNCTION vector floor_quotient_##vector(vector a, vector b) {                               \
    const vector divisor = (b == 0) | (b == -1) ? (vector)(1) : b, quotient = a / divisor;    \
    const vector rounded_up = (quotient * divisor != a) & ((a < 0) != (divisor < 0));         \
    return b == 0 ? (vector)(0) : b == -1 ? -wrap(a) : rounded_up ? quotient - 1 : quotient;  \
  }
DEFINE_FLOOR_QUOTIENT(ivec, wrapping)

// Lane by lane, for entries that don't lie side by side. `entry` may use `index`, the lane's own flat index, and
// `place` is where in the line a `lane` lies.
#define GATHER(vector, number, name, place, entry)          \
  union { vector all; number lane[WIDTH]; } name##_lanes;   \
  UNROLLED(lane, WIDTH) {                                   \
    const uint index = start + (place);                     \
    name##_lanes.lane[lane] = entry;                        \
  }                                                         \
  const vector name = name##_lanes.all;
#define SCATTER(vector, number, value, length, entry) {     \
  union { vector all; number lane[WIDTH]; } lanes;          \
  lanes.all = value;                                        \
  UNROLLED(lane, WIDTH) if (at + lane < length) {           \
    const uint index = start + at + lane;                   \
    entry = lanes.lane[lane];                               \
  }                                                         \
}

// The statements cover a STRETCH of entries at once.
#define STEPS_PER_LINE CEIL_DIV(LENGTH, STRETCH)

// For READS and WRITES, which list the arrays.
#define READ_PARAMETER(type, name) IN(type) name,
#define WRITE_PARAMETER(type, name) OUT(type) name,
// A list of parameters can't end in a comma, so the last one is listed apart.
#define LAST_PARAMETER(type, name) OUT(type) name
#define PARAMETERS READS(READ_PARAMETER) WRITES(WRITE_PARAMETER) LAST_WRITE(LAST_PARAMETER)
#define ALL_ALIGNED READS(ALIGNED) WRITES(ALIGNED) LAST_WRITE(ALIGNED)
// A stage is inlined into a kernel whose own pointers are `restrict`.
#define STAGE_READ(type, name) GLOBAL const type* name,
#define STAGE_WRITE(type, name) GLOBAL type* name,
#define STAGE_LAST(type, name) GLOBAL type* name
#define STAGE_PARAMETERS READS(STAGE_READ) WRITES(STAGE_WRITE) LAST_WRITE(STAGE_LAST)
