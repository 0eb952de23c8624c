// Which value of a window a selecting pool takes. RANK(x) is the measure that it maximizes.

#include "vectors.cl"

// The first of equals stays, and so does the first NaN, which beats every number.
#define BEATS(value, best) (!(RANK(value) <= RANK(best)) && (best) == (best))
