// The first step of clipping: the sum of squares of each chunk of the gradients. See chunks.cl.

#include "optimizers/chunks.cl"
#include "rows.cl"

KERNEL sum_squares(PARAMETERS(GRADIENT_PARAMETER) OUT(float) squares) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  FIND_CHUNK
  vec sums = 0.0f;
  FOR_CHUNK(at) sums += load_row(gradients, at, length) * load_row(gradients, at, length);
  const float sum = row_sum(sums, shared);
  if (LOCAL_ID == 0) squares[FIRST_CHUNK + GROUP_ID] = sum;
}
