// How running totals reach the entries of (OUTER, LENGTH, INNER), which is cut into chunks of CHUNK lines.
//
// Where INNER is 1, the entries of a GPU's neighbouring work-items lie a chunk apart. So they are STAGED: a work-group
// moves all its chunks, which lie side by side, through local memory.

#include "vectors.cl"

#define CHUNKS CEIL_DIV(LENGTH, CHUNK)

#if STAGED
FUNCTION int start_of_group(int group) {
  const int chunk = min(group * GROUP_SIZE, OUTER * CHUNKS);
  return chunk / CHUNKS * LENGTH + chunk % CHUNKS * CHUNK;
}

// The gaps keep neighbouring chunks out of one bank.
#define SLOT(i) staged[(uint)(i) + (uint)(i) / 32]
#define FOR_STAGED(i) for (int turn = 0, i = LOCAL_ID; turn < CHUNK; turn++, i += GROUP_SIZE) if (i < staged_count)

#define STAGE_IN(x)                                                                                     \
  LOCAL_ARRAY vec staged[GROUP_SIZE * CHUNK + GROUP_SIZE * CHUNK / 32];                                 \
  const int staged_start = start_of_group(GROUP_ID), staged_count = start_of_group(GROUP_ID + 1) - staged_start; \
  FOR_STAGED(i) SLOT(i) = load(x + staged_start + i);                                                   \
  BARRIER();
#define STAGE_OUT(y) \
  BARRIER();         \
  FOR_STAGED(i) store(y + staged_start + i, SLOT(i));
#define load_line(x, line, at) SLOT((line) - staged_start)
#define store_line(y, line, at, value) SLOT((line) - staged_start) = (value)
#else
#define STAGE_IN(x)
#define STAGE_OUT(y)
#define load_line(x, line, at) load_row(x + (line) * INNER, at, INNER)
#define store_line(y, line, at, value) store_row(y + (line) * INNER, at, INNER, value)
#endif
