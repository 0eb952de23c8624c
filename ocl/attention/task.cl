// A task of attention: LANES rows of one head, queries or keys. It passes over the other side's rows BLOCK at a time.
// Each operand X has its head at X_START and its rows X_STEP apart. Results are (BATCH, time, HEADS, HEAD_DIM).
//
// lanes.cl, or fragments.cuh on tensor cores, says who holds which part of a task, and multiplies.

#include "random/lanes.cl"

#define FOR_LANES(v) UNROLLED(v, TILE_VECTORS)
#define TASKS(rows) (BATCH * HEADS * CEIL_DIV(rows, LANES))

#define OPERAND_PARAMETERS \
  IN(float) qs, IN(float) ks, IN(float) vs, IN(float) masks, IN(int) query_lengths, IN(int) key_lengths, IN(int) seeds

typedef vec Lanes[TILE_VECTORS];

// `first` is the first of its own rows. Past `queries` and `keys` lies padding.
typedef struct {
  GLOBAL const float *q, *k, *v, *mask;
  int sample, head, first, queries, keys, seed;
} Task;

#define TASK(index, rows) task_of(index, CEIL_DIV(rows, LANES), qs, ks, vs, masks, query_lengths, key_lengths, seeds)

FUNCTION Task task_of(int index, int per_head, GLOBAL const float* qs, GLOBAL const float* ks, GLOBAL const float* vs,
                      GLOBAL const float* masks, GLOBAL const int* query_lengths, GLOBAL const int* key_lengths,
                      GLOBAL const int* seeds) {
  const int sample = index / per_head / HEADS, head = index / per_head % HEADS;
  const Task task = {qs + Q_START, ks + K_START, vs + V_START, MASKED ? masks + MASK_START : masks,
                     sample, head, index % per_head * LANES,
                     RAGGED_QUERIES ? query_lengths[sample] : QUERIES, RAGGED_KEYS ? key_lengths[sample] : KEYS,
                     THRESHOLD ? (int)mix_bits(seeds[sample], head) : 0};
  return task;
}
