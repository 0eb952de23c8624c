// From the squares of all CHUNKS, the scale that brings the gradients' norm down to CLIP_NORM. One work-group does it.

#include "reduce.cl"

KERNEL clip(IN(float) squares, OUT(float) scale) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  float sum = 0.0f;
  for (int i = LOCAL_ID; i < CHUNKS; i += GROUP_SIZE) sum += squares[i];
  const float wanted = CLIP_NORM / (sqrt(group_sum(sum, shared)) + EPSILON);
  if (LOCAL_ID == 0) scale[0] = wanted > 1.0f ? 1.0f : wanted;
}
