// `uvec` holds WIDTH unsigned ints.

#include "numbers/access.cl"

DEFINE_VECTOR(_uint32, uint, uvec)
