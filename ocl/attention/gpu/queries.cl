// The gradient of attention's queries, or with OF_SCORES that of the scores, as in attention/queries.cl.
// A work-group has some queries; see tiles.cl.

#include "attention/gpu/rows.cl"

typedef struct {
  float q[LANES * PITCH(HEAD_DIM)], dy[LANES * PITCH(VALUE_DIM)];
  float k[BLOCK * PITCH(HEAD_DIM)], v[BLOCK * PITCH(VALUE_DIM)];
  float passed[PASSED_SIZE];
} Tiles;

KERNEL queries(OPERAND_PARAMETERS, IN(float) dys, IN(float) statistics, IN(float) deltas, OUT(float) gradient) {
  ALIGNED(float, gradient)
  LOCAL_TILES(tiles);
  const Task task = TASK(task_number(GROUP_ID, CEIL_DIV(QUERIES, LANES), true), QUERIES);
  const int end = seen_keys(task), sample = task.sample, head = task.head;

  float own_q[SHARE(LANES, HEAD_DIM)], own_dy[SHARE(LANES, VALUE_DIM)];
  float next_k[SHARE(BLOCK, HEAD_DIM)], next_v[SHARE(BLOCK, VALUE_DIM)];
  fetch_rows(own_q, LANES, HEAD_DIM, task.q, Q_STEP, task.first, task.queries);
  fetch_rows(own_dy, LANES, VALUE_DIM, dys + DY_START, DY_STEP, task.first, task.queries);
  fetch_rows(next_k, BLOCK, HEAD_DIM, task.k, K_STEP, 0, end);
  fetch_rows(next_v, BLOCK, VALUE_DIM, task.v, V_STEP, 0, end);
  put_rows(tiles.q, LANES, HEAD_DIM, own_q, SCALE);
  put_rows(tiles.dy, LANES, VALUE_DIM, own_dy, 1.0f);

  Lanes sums[HELD(HEAD_DIM)], weights[HELD_SCORES], pulls[HELD_SCORES], top, inverse, delta, scale;
  FOR_LANES(v) {
    const int row = min(task.first + own_row(v), QUERIES - 1);
    top[v] = LINE(statistics, 2, 0)[row], inverse[v] = LINE(statistics, 2, 1)[row];
    delta[v] = LINE(deltas, 1, 0)[row], scale[v] = SCALE;
  }
  clear(sums, HELD(HEAD_DIM));
  ROLLED(turn, CEIL_DIV(OF_SCORES ? KEYS : end, BLOCK)) {
    const int start = turn * BLOCK;
    put_rows(tiles.v, BLOCK, VALUE_DIM, next_v, 1.0f);
    fetch_rows(next_v, BLOCK, VALUE_DIM, task.v, V_STEP, start + BLOCK, end);
    BARRIER();
    dot_rows(pulls, tiles.dy, tiles.v, VALUE_DIM);
    put_rows(tiles.k, BLOCK, HEAD_DIM, next_k, 1.0f);
    fetch_rows(next_k, BLOCK, HEAD_DIM, task.k, K_STEP, start + BLOCK, end);
    BARRIER();
    dot_rows(weights, tiles.q, tiles.k, HEAD_DIM);
    make_scores(weights, task, start, end, true);
    FOR_SCORES(j, v) {
      const int query = task.first + own_row(v), key = start + PLACE(j, SCORE_RUN);
      const float weight = weight_of(weights[j][v] - top[v]) * inverse[v];
      pulls[j][v] = weight * (pulls[j][v] * kept(task, query, key) - delta[v]);
      if (OF_SCORES && query < QUERIES && key < KEYS)
        LINE(gradient, KEYS, 0)[query * KEYS + key] = query < task.queries ? pulls[j][v] : 0.0f;
    }
#if !OF_SCORES
    pass_weights(tiles.passed, pulls);
    AWAIT_WEIGHTS();
    add_rows(sums, pulls, tiles.passed, tiles.k, HEAD_DIM);
#endif
  }
#if !OF_SCORES
  give_rows(gradient, QUERIES, HEAD_DIM, task, sums, scale, task.queries);
#endif
}
