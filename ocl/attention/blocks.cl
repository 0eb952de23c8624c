// What attention's kernels share.
//
// A work-item owns LANES rows of one head, queries or keys, and holds them transposed, a row on each lane. It passes
// over the other side's rows BLOCK at a time, and multiplies in register tiles of TILE × TILE_VECTORS vectors.
// Each operand X has its head at X_START and its rows X_STEP apart. Results are (BATCH, time, HEADS, depth).

#include "random/lanes.cl"
#if WIDTH > 1
#include "cpu/squares.cl"
#endif

#define LANES (TILE_VECTORS * WIDTH)
#define PADDED(depth) (CEIL_DIV(depth, GRAIN) * GRAIN)
#define FOR_LANES(v) UNROLLED(v, TILE_VECTORS)
// On a GPU, a row stays in registers only if every index into it is a constant.
#if IN_REGISTERS
#define FOR_DEPTH UNROLLED
#define FOR_BLOCK(j, count) UNROLLED(j, BLOCK) if (j < (count))
#else
#define FOR_DEPTH ROLLED
#define FOR_BLOCK ROLLED
#endif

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

FUNCTION ivec own_rows(const Task task, int v) { return task.first + v * WIDTH + LANE_NUMBERS; }

FUNCTION void clear(Lanes* own, int depth) { FOR_DEPTH(d, PADDED(depth)) FOR_LANES(v) own[d][v] = 0.0f; }

// Lanes past the last of `count` rows repeat it.
FUNCTION void take_rows(Lanes* own, int depth, GLOBAL const float* rows, int step, int first, int count) {
  FOR_DEPTH(square_index, VECTORS(depth)) ROLLED(v, TILE_VECTORS) {
    const int d = square_index * WIDTH;
    vec square[WIDTH];
    UNROLLED(i, WIDTH) square[i] = load_row(rows + min(first + v * WIDTH + i, count - 1) * step, d, depth);
#if WIDTH > 1
    transpose(square);
#endif
    UNROLLED(i, WIDTH) own[d + i][v] = square[i];
  }
}

// Stores own × factor, and zeros from row `length` on.
FUNCTION void give_rows(GLOBAL float* result, int rows, int depth, const Task task, const Lanes* own,
                        const Lanes factor, int length) {
  FOR_DEPTH(square_index, VECTORS(depth)) ROLLED(v, TILE_VECTORS) {
    const int d = square_index * WIDTH, top = task.first + v * WIDTH;
    vec square[WIDTH];
    UNROLLED(i, WIDTH) square[i] = own_rows(task, v) < length ? own[d + i][v] * factor[v] : (vec)(0.0f);
#if WIDTH > 1
    transpose(square);
#endif
    UNROLLED(i, WIDTH) if (rows % LANES == 0 || top + i < rows)
      store_row(result + ((task.sample * rows + top + i) * HEADS + task.head) * depth, d, depth, square[i]);
  }
}

// products[j] is each own row times the other side's row j.
FUNCTION void dot_rows(Lanes* products, const Lanes* own, int depth, GLOBAL const float* others, int step, int count) {
  FOR_DEPTH(part, BLOCK / TILE) {
    if (part * TILE >= count) break;
    vec tile[TILE][TILE_VECTORS];
    GLOBAL const float* rows[TILE];
    UNROLLED(j, TILE) {
      rows[j] = others + min(part * TILE + j, count - 1) * step;
      FOR_LANES(v) tile[j][v] = 0.0f;
    }
    FOR_DEPTH(d, depth) UNROLLED(j, TILE) FOR_LANES(v) tile[j][v] += rows[j][d] * own[d][v];
    UNROLLED(j, TILE) FOR_LANES(v) products[part * TILE + j][v] = tile[j][v];
  }
}

// own = own × keep + the other side's rows, each times its weights.
FUNCTION void add_rows(Lanes* own, int depth, const Lanes keep, const Lanes* weights, GLOBAL const float* others,
                       int step, int count) {
  FOR_DEPTH(part, CEIL_DIV(depth, TILE)) {
    vec tile[TILE][TILE_VECTORS];
    UNROLLED(i, TILE) FOR_LANES(v) tile[i][v] = own[part * TILE + i][v] * keep[v];
    FOR_BLOCK(j, count) UNROLLED(i, TILE) {
      const float value = others[j * step + (depth % TILE ? min(part * TILE + i, depth - 1) : part * TILE + i)];
      FOR_LANES(v) tile[i][v] += value * weights[j][v];
    }
    UNROLLED(i, TILE) FOR_LANES(v) own[part * TILE + i][v] = tile[i][v];
  }
}

// The scores between the own rows of vector v and one row of the other side, from their products.
FUNCTION vec score(const Task task, vec product, int v, int other, bool own_queries) {
  vec scores = product * SCALE;
  if (MASKED) {
    const int own_step = own_queries ? MASK_STEP : MASK_KEY_STEP, last = (own_queries ? QUERIES : KEYS) - 1;
    GLOBAL const float* line = task.mask + other * (own_queries ? MASK_KEY_STEP : MASK_STEP);
    Floats mask;
    UNROLLED(i, WIDTH) mask.lane[i] = line[min(task.first + v * WIDTH + i, last) * own_step];
    scores = mask.all == -INFINITY ? mask.all : scores + mask.all;
  }
  if (CAUSAL && own_queries) scores = own_rows(task, v) < other ? (vec)(-INFINITY) : scores;
  if (CAUSAL && !own_queries) scores = own_rows(task, v) > other ? (vec)(-INFINITY) : scores;
  return scores;
}

// What dropout multiplies those weights by.
FUNCTION vec kept(const Task task, int v, int other, bool own_queries) {
  if (!THRESHOLD) return 1.0f;
  const ivec own = own_rows(task, v), query = own_queries ? own : (ivec)(other), key = own_queries ? (ivec)(other) : own;
  const ivec drawn = mix_lanes(mix_lanes((ivec)(task.seed), query), key) >> 8 & 0xffffff;
  return drawn >= THRESHOLD ? (vec)(KEPT) : (vec)(0.0f);
}

// How many keys the own queries can see.
FUNCTION int seen_keys(const Task task) {
  return task.first >= task.queries ? 0 : CAUSAL ? min(task.keys, task.first + LANES) : task.keys;
}

// A vector of the own queries' line of QUERIES numbers, such as their statistics.
FUNCTION vec load_own(GLOBAL const float* line, const Task task, int v) {
  return task.first + v * WIDTH < QUERIES ? load_row(line, task.first + v * WIDTH, QUERIES) : (vec)(0.0f);
}

FUNCTION void store_own(GLOBAL float* line, const Task task, int v, vec value) {
  if (task.first + v * WIDTH < QUERIES)
    store_row(line, task.first + v * WIDTH, QUERIES, own_rows(task, v) < task.queries ? value : (vec)(0.0f));
}

// The head's line in an array of (BATCH, HEADS, lines, QUERIES).
#define LINE(array, lines, line) (array + ((task.sample * HEADS + task.head) * (lines) + (line)) * QUERIES)
