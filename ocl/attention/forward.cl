// Attention's result, with a running softmax. A task has some queries; see blocks.cl.
// `statistics` is (BATCH, HEADS, 2, QUERIES): each row's largest score, and 1 / the sum of its exponentials.

#include "attention/blocks.cl"

KERNEL forward(OPERAND_PARAMETERS, OUT(float) result, OUT(float) statistics) {
  FOR_EACH(index, TASKS(QUERIES)) {
    const Task task = TASK(index, QUERIES);
    const int keys = seen_keys(task);
    Lanes q[PADDED(HEAD_DIM)], sums[PADDED(VALUE_DIM)], weights[BLOCK], top, total, factor;
    if (keys) take_rows(q, HEAD_DIM, task.q, Q_STEP, task.first, task.queries);
    clear(sums, VALUE_DIM);
    FOR_LANES(v) top[v] = -INFINITY, total[v] = 0.0f;
    for (int start = 0; start < keys; start += BLOCK) {
      const int count = min(BLOCK, keys - start);
      dot_rows(weights, q, HEAD_DIM, task.k + start * K_STEP, K_STEP, count);
      FOR_LANES(v) factor[v] = top[v];
      ROLLED(j, count) FOR_LANES(v) {
        weights[j][v] = score(task, weights[j][v], v, start + j, true);
        top[v] = weights[j][v] > top[v] ? weights[j][v] : top[v];
      }
      FOR_LANES(v) {
        factor[v] = exp(factor[v] - finite_top(top[v]));
        total[v] *= factor[v];
      }
      ROLLED(j, count) FOR_LANES(v) {
        const vec weight = exp(weights[j][v] - finite_top(top[v]));
        total[v] += weight;
        weights[j][v] = weight * kept(task, own_rows(task, v), (ivec)(start + j));
      }
      add_rows(sums, VALUE_DIM, factor, weights, task.v + start * V_STEP, V_STEP, count);
    }
    FOR_LANES(v) {
      factor[v] = total[v] == 0.0f ? (vec)(0.0f) : 1.0f / total[v];
      store_own(LINE(statistics, 2, 0), task, v, finite_top(top[v]));
      store_own(LINE(statistics, 2, 1), task, v, factor[v]);
    }
    give_rows(result, QUERIES, VALUE_DIM, task, sums, factor, task.queries);
  }
}
