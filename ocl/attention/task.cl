// A task of attention: LANES rows of one head, queries or keys. It passes over the other side's rows BLOCK at a time.
// Each operand X has its head at X_START and its rows X_STEP apart. Results are (BATCH, time, HEADS, HEAD_DIM).
//
// In lanes.cl a work-item has a task, and in gpu/tiles.cl a work-group.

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

// How many keys the own queries can see.
FUNCTION int seen_keys(const Task task) {
  return task.first >= task.queries ? 0 : CAUSAL ? min(task.keys, task.first + LANES) : task.keys;
}

// What dropout multiplies these weights by.
FUNCTION vec kept(const Task task, ivec query, ivec key) {
  if (!THRESHOLD) return 1.0f;
  const ivec drawn = mix_lanes(mix_lanes((ivec)(task.seed), query), key) >> 8 & 0xffffff;
  return drawn >= THRESHOLD ? (vec)(KEPT) : (vec)(0.0f);
}

FUNCTION vec finite_top(vec top) { return top == -INFINITY ? (vec)(0.0f) : top; }

// The head's line in an array of (BATCH, HEADS, lines, QUERIES).
#define LINE(array, lines, line) (array + ((task.sample * HEADS + task.head) * (lines) + (line)) * QUERIES)
