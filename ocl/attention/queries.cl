// The gradient of attention's queries, from weights that are computed again. A task has some queries; see
// blocks.cl. It also writes their `deltas` (BATCH, HEADS, QUERIES), the result times its gradient, for keys.cl.
// With OF_SCORES it writes the scores' gradient instead, (BATCH, HEADS, QUERIES, KEYS), which is that of a mask.

#include "attention/blocks.cl"

FUNCTION void store_scores(GLOBAL float* gradient, const Task task, int v, int key, vec values) {
  Floats lanes;
  lanes.all = own_rows(task, v) < task.queries ? values : (vec)(0.0f);
  UNROLLED(i, WIDTH) if (task.first + v * WIDTH + i < QUERIES)
    LINE(gradient, KEYS, 0)[(task.first + v * WIDTH + i) * KEYS + key] = lanes.lane[i];
}

KERNEL queries(OPERAND_PARAMETERS, IN(float) dys, IN(float) statistics, IN(float) results,
               OUT(float) gradient, OUT(float) deltas) {
  FOR_EACH(index, TASKS(QUERIES)) {
    const Task task = TASK(index, QUERIES);
    const int keys = seen_keys(task), sample = task.sample, head = task.head;
    Lanes q[PADDED(HEAD_DIM)], dy[PADDED(VALUE_DIM)], sums[PADDED(HEAD_DIM)], weights[BLOCK], pulls[BLOCK];
    Lanes top, inverse, delta, one, scale;
    FOR_LANES(v) {
      top[v] = load_own(LINE(statistics, 2, 0), task, v);
      inverse[v] = load_own(LINE(statistics, 2, 1), task, v);
      delta[v] = 0.0f, one[v] = 1.0f, scale[v] = SCALE;
    }
    if (keys) {
      take_rows(dy, VALUE_DIM, dys + DY_START, DY_STEP, task.first, task.queries);
      find_deltas(delta, dy, results + RESULT_START, task.first, task.queries);
      take_rows(q, HEAD_DIM, task.q, Q_STEP, task.first, task.queries);
    }
    clear(sums, HEAD_DIM);
    for (int start = 0; start < keys; start += BLOCK) {
      const int count = min(BLOCK, keys - start);
      dot_rows(weights, q, HEAD_DIM, task.k + start * K_STEP, K_STEP, count);
      dot_rows(pulls, dy, VALUE_DIM, task.v + start * V_STEP, V_STEP, count);
      ROLLED(j, count) FOR_LANES(v) {
        const vec weight = exp(score(task, weights[j][v], v, start + j, true) - top[v]) * inverse[v];
        pulls[j][v] = weight * (pulls[j][v] * kept(task, own_rows(task, v), (ivec)(start + j)) - delta[v]);
        if (OF_SCORES) store_scores(gradient, task, v, start + j, pulls[j][v]);
      }
      if (!OF_SCORES) add_rows(sums, HEAD_DIM, one, pulls, task.k + start * K_STEP, K_STEP, count);
    }
    if (OF_SCORES) {
      for (int key = keys; key < KEYS; key++) FOR_LANES(v) store_scores(gradient, task, v, key, 0.0f);
    } else {
      FOR_LANES(v) store_own(LINE(deltas, 1, 0), task, v, delta[v]);
      give_rows(gradient, QUERIES, HEAD_DIM, task, sums, scale, task.queries);
    }
  }
}
