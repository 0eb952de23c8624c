// Launches over many parameters at once. A work-group handles CHUNK values of one of them.
// PARAMETERS(X) lists them as X(number, size, first work-group, rate factor, weight decay).

#include "vectors.cl"

#define GRADIENT_PARAMETER(n, size, first_group, own_factor, own_decay) IN(float) gradient_##n,
#define FOR_CHUNK(at) \
  for (int at = start + LOCAL_ID * WIDTH; at - start < min(CHUNK, length - start); at += GROUP_SIZE * WIDTH)

#define CHOOSE_GRADIENT(n, size, first_group, own_factor, own_decay) \
  if (GROUP_ID >= first_group) gradients = gradient_##n, length = size, start = (GROUP_ID - first_group) * CHUNK;
#define FIND_CHUNK                            \
  GLOBAL const float* gradients = gradient_0; \
  int length = 0, start = 0;                  \
  PARAMETERS(CHOOSE_GRADIENT)
