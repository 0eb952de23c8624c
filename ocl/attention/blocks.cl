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

#ifdef RESULT_STEP
// The gradients `dy` of the queries from `first` on, times their results. The terms are added in the order of
// dot_rows, so a query with one key gets a gradient of exactly zero.
FUNCTION void find_deltas(Lanes deltas, const Lanes* dy, GLOBAL const float* results, int first, int queries) {
  Lanes result[PADDED(VALUE_DIM)];
  take_rows(result, VALUE_DIM, results, RESULT_STEP, first, queries);
  FOR_LANES(v) deltas[v] = 0.0f;
  ROLLED(d, VALUE_DIM) FOR_LANES(v) deltas[v] += dy[d][v] * result[d][v];
}
#endif

// For own keys and `count` queries: turns the products with the keys into weights, and those with the values into the
// scores' gradient.
FUNCTION void weigh_queries(Lanes* weights, Lanes* pulls, const Task task, GLOBAL const float* statistics,
                            GLOBAL const float* deltas, int start, int count) {
  ROLLED(j, count) FOR_LANES(v) {
    const int query = start + j;
    const vec shifted = score(task, weights[j][v], v, query, false) - LINE(statistics, 2, 0)[query];
    const vec weight = exp(shifted) * LINE(statistics, 2, 1)[query];
    const vec stays = kept(task, (ivec)(query), own_rows(task, v));
    pulls[j][v] = weight * (pulls[j][v] * stays - deltas[query]);
    weights[j][v] = weight * stays;
  }
}

// A vector of the own queries' line of QUERIES numbers, such as their statistics.
FUNCTION vec load_own(GLOBAL const float* line, const Task task, int v) {
  return own_first(task, v) < QUERIES ? load_row(line, own_first(task, v), QUERIES) : (vec)(0.0f);
}

FUNCTION void store_own(GLOBAL float* line, const Task task, int v, vec value) {
  if (own_first(task, v) < QUERIES)
    store_row(line, own_first(task, v), QUERIES, own_rows(task, v) < task.queries ? value : (vec)(0.0f));
}
