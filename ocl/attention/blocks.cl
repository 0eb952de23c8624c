// What the kernels in CPU shapes do with a task's rows. See task.cl.

#include "attention/lanes.cl"

FUNCTION void clear(Lanes* own, int dim) { ROLLED(d, PADDED(dim)) FOR_LANES(v) own[d][v] = 0.0f; }

// The scores between the own rows of vector v and one row of the other side, from their products.
FUNCTION vec score(const Task task, vec product, int v, int other, bool own_queries) {
  vec scores = product * SCALE;
  if (MASKED) {
    const int own_step = own_queries ? MASK_STEP : MASK_KEY_STEP, last = (own_queries ? QUERIES : KEYS) - 1;
    GLOBAL const float* line = task.mask + other * (own_queries ? MASK_KEY_STEP : MASK_STEP);
    Floats mask;
    UNROLLED(i, WIDTH) mask.lane[i] = line[min(own_first(task, v) + i, last) * own_step];
    scores = mask.all == -INFINITY ? mask.all : scores + mask.all;
  }
  if (CAUSAL && own_queries) scores = own_rows(task, v) < other ? (vec)(-INFINITY) : scores;
  if (CAUSAL && !own_queries) scores = own_rows(task, v) > other ? (vec)(-INFINITY) : scores;
  return scores;
}

// A vector of the own queries' line of QUERIES numbers, such as their statistics.
FUNCTION vec load_own(GLOBAL const float* line, const Task task, int v) {
  return own_first(task, v) < QUERIES ? load_row(line, own_first(task, v), QUERIES) : (vec)(0.0f);
}

FUNCTION void store_own(GLOBAL float* line, const Task task, int v, vec value) {
  if (own_first(task, v) < QUERIES)
    store_row(line, own_first(task, v), QUERIES, own_rows(task, v) < task.queries ? value : (vec)(0.0f));
}
