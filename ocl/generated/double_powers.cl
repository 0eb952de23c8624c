// pow and fmod for float64. See lanes.cl.
//
// In PoCL's own, an infinite or NaN lane spoils its neighbours, so a driver takes them lane by lane. Only the cpu
// device defines _VELES_EXPORT.

#include "numbers/doubles.cl"

#if WIDTH > 1 && !defined(_VELES_EXPORT)
#define DEFINE_BY_LANES(name)                                               \
  FUNCTION dvec name##_float64(dvec x, dvec y) {                            \
    union { dvec all; double lane[WIDTH]; } first, second;                  \
    first.all = x, second.all = y;                                          \
    ROLLED(i, WIDTH) first.lane[i] = name(first.lane[i], second.lane[i]);   \
    return first.all;                                                       \
  }
DEFINE_BY_LANES(pow)
DEFINE_BY_LANES(fmod)
#else
#define pow_float64 pow
#define fmod_float64 fmod
#endif
