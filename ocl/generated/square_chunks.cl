// The sum of squares of each chunk of many arrays, into SUMS. STATEMENTS choose `values`. See chunks.cl.

#include "generated/chunks.cl"
#include "rows.cl"

KERNEL square_chunks(PARAMETERS) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  STATEMENTS
  vec sums = 0.0f;
  FOR_CHUNK(at) {
    const vec value = load_row(values, at, length);
    sums += value * value;
  }
  const float sum = row_sum(sums, shared);
  if (LOCAL_ID == 0) SUMS[FIRST_CHUNK + GROUP_ID] = sum;
}
