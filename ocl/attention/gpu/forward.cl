// Attention's result and statistics, as in attention/forward.cl. A work-group has some queries; see tiles.cl.
// With several SPLITS it takes only SPAN of the keys, both outputs have the splits as a first axis, and merge.cl follows.

#include "attention/gpu/rows.cl"

typedef struct {
  float q[LANES * PITCH(HEAD_DIM)], k[BLOCK * PITCH(HEAD_DIM)], v[BLOCK * PITCH(VALUE_DIM)];
  float passed[PASSED_SIZE], exchange[EXCHANGE_SIZE];
} Tiles;

KERNEL forward(OPERAND_PARAMETERS, OUT(float) result, OUT(float) statistics) {
  ALIGNED(float, result)
  LOCAL_TILES(tiles);
  const Task task = TASK(task_number(GROUP_ID / SPLITS, CEIL_DIV(QUERIES, LANES), true), QUERIES);
  const int split = GROUP_ID % SPLITS, begin = split * SPAN, end = min(seen_keys(task), begin + SPAN);

  float own_q[SHARE(LANES, HEAD_DIM)], next_k[SHARE(BLOCK, HEAD_DIM)], next_v[SHARE(BLOCK, VALUE_DIM)];
  fetch_rows(own_q, LANES, HEAD_DIM, task.q, Q_STEP, task.first, task.queries);
  fetch_rows(next_k, BLOCK, HEAD_DIM, task.k, K_STEP, begin, end);
  fetch_rows(next_v, BLOCK, VALUE_DIM, task.v, V_STEP, begin, end);
  put_rows(tiles.q, LANES, HEAD_DIM, own_q, SCALE);

  Lanes sums[HELD(VALUE_DIM)], weights[HELD_SCORES], top, total, factor;
  clear(sums, HELD(VALUE_DIM));
  FOR_LANES(v) top[v] = -INFINITY, total[v] = 0.0f;
  ROLLED(turn, CEIL_DIV(end - begin, BLOCK)) {
    const int start = begin + turn * BLOCK;
    put_rows(tiles.k, BLOCK, HEAD_DIM, next_k, 1.0f);
    fetch_rows(next_k, BLOCK, HEAD_DIM, task.k, K_STEP, start + BLOCK, end);
    BARRIER();
    dot_rows(weights, tiles.q, tiles.k, HEAD_DIM);
    make_scores(weights, task, start, end, true);
    FOR_LANES(v) factor[v] = top[v];
    FOR_SCORES(j, v) top[v] = fmax(top[v], weights[j][v]);
    combine_holders(top, tiles.exchange, true);
    FOR_LANES(v) {
      factor[v] = weight_of(factor[v] - finite_top(top[v]));
      total[v] *= factor[v];
      UNROLLED(d, HELD(VALUE_DIM)) sums[d][v] *= factor[v];
    }
    FOR_SCORES(j, v) {
      const float weight = weight_of(weights[j][v] - finite_top(top[v]));
      total[v] += weight;
      weights[j][v] = weight * kept(task, task.first + own_row(v), start + PLACE(j, SCORE_RUN));
    }
    pass_weights(tiles.passed, weights);
    put_rows(tiles.v, BLOCK, VALUE_DIM, next_v, 1.0f);
    fetch_rows(next_v, BLOCK, VALUE_DIM, task.v, V_STEP, start + BLOCK, end);
    BARRIER();
    add_rows(sums, weights, tiles.passed, tiles.v, VALUE_DIM);
  }

  combine_holders(total, tiles.exchange, false);
  statistics += split * BATCH * HEADS * 2 * QUERIES;
  FOR_LANES(v) {
    factor[v] = total[v] == 0.0f ? 0.0f : 1.0f / total[v];
    const int row = task.first + own_row(v);
    if (HOLDER == 0 && row < QUERIES) {
      LINE(statistics, 2, 0)[row] = row < task.queries ? finite_top(top[v]) : 0.0f;
      LINE(statistics, 2, 1)[row] = row < task.queries ? factor[v] : 0.0f;
    }
  }
  give_rows(result + split * BATCH * QUERIES * HEADS * VALUE_DIM, QUERIES, VALUE_DIM, task, sums, factor, task.queries);
}
