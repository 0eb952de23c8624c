// The total of the sums of all CHUNKS. One work-group adds them, in stretches that keep each serial sum short.

#include "rows.cl"

#define STRETCH (64 * GROUP_SIZE * WIDTH)

KERNEL sum_chunks(IN(float) chunks, OUT(float) total) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  vec sums = 0.0f;
  for (int start = 0; start < CHUNKS; start += STRETCH) {
    vec stretch = 0.0f;
    FOR_VECTORS(at, start, min(STRETCH, CHUNKS - start)) stretch += load_row(chunks, at, CHUNKS);
    sums += stretch;
  }
  const float sum = row_sum(sums, shared);
  if (LOCAL_ID == 0) total[0] = sum;
}
