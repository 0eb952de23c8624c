// `lvec` and `ulvec` hold WIDTH integers of 64 bits.
//
// In CPU shapes, a comparison of such numbers has lanes of 64 bits, and so must a condition that chooses between them.
// A file that is rewritten for them has the names below in the place of those for ints, which stay ints in memory.

#include "numbers/access.cl"

#ifndef LONG
#define LONG long
#endif

DEFINE_VECTOR(_int64, LONG, lvec)
DEFINE_VECTOR(_uint64, ulong, ulvec)

#if WIDTH == 1
typedef int wide_ivec;
#define wrapping_long(x) ((ulong)(x))
#else
typedef lvec wide_ivec;
#define wrapping_long(x) (x)
#endif

#define wide_mask(x) converted(wide_ivec, x)
#define narrow_mask(x) converted(ivec, x)

#define WIDE_LANE_NUMBERS wide_mask(LANE_NUMBERS)
#define wide_load_row_ints(row, at, length) wide_mask(load_row_ints(row, at, length))
#define wide_store_row_ints(row, at, length, value) store_row_ints(row, at, length, narrow_mask((wide_ivec)(value)))
#define wide_mix_lanes(key, counter) wide_mask(mix_lanes(narrow_mask(key), narrow_mask(counter)))

#ifndef WIDE_LOCAL_ARRAY
#define WIDE_LOCAL_ARRAY local __attribute__((aligned(WIDTH > 4 ? 8 * WIDTH : 32)))
#endif
