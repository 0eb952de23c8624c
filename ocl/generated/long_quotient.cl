// floor_divide for int64. See lanes.cl.

#include "generated/lanes.cl"
#include "numbers/longs.cl"

DEFINE_FLOOR_QUOTIENT(lvec, wrapping_long)
