// What vectors.cl has for floats, for another type of 32 or 64 bits.

#include "vectors.cl"

// A lane keeps its value, as far as the other type can hold it.
#if WIDTH == 1
#define converted(vector, x) ((vector)(x))
#define DEFINE_VECTOR(suffix, number, vector) typedef number vector; DEFINE_ACCESS(suffix, number, vector)
#else
#define converted(vector, x) __builtin_convertvector(x, vector)
#define DEFINE_VECTOR(suffix, number, vector) \
  typedef OF_WIDTH(number, WIDTH) vector;     \
  DEFINE_ACCESS(suffix, number, vector)
#endif
