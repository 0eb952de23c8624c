// The gradients of attention's keys and values, from weights that are computed again. A task has some keys and
// gathers from all queries, so no sum is shared; see blocks.cl.

#include "attention/blocks.cl"

KERNEL keys(OPERAND_PARAMETERS, IN(float) dys, IN(float) statistics, IN(float) deltas,
            OUT(float) key_gradient, OUT(float) value_gradient) {
  FOR_EACH(index, TASKS(KEYS)) {
    const Task task = TASK(index, KEYS);
    const int queries = task.first < task.keys ? task.queries : 0, sample = task.sample, head = task.head;
    GLOBAL const float* dy = dys + DY_START;
    Lanes k[PADDED(HEAD_DIM)], values[PADDED(VALUE_DIM)], dk[PADDED(HEAD_DIM)], dv[PADDED(VALUE_DIM)];
    Lanes weights[BLOCK], pulls[BLOCK], one, scale;
    FOR_LANES(v) one[v] = 1.0f, scale[v] = SCALE;
    if (queries) {
      take_rows(k, HEAD_DIM, task.k, K_STEP, task.first, task.keys);
      take_rows(values, VALUE_DIM, task.v, V_STEP, task.first, task.keys);
    }
    clear(dk, HEAD_DIM);
    clear(dv, VALUE_DIM);
    for (int start = CAUSAL ? task.first : 0; start < queries; start += BLOCK) {
      const int count = min(BLOCK, queries - start);
      dot_rows(weights, k, HEAD_DIM, task.q + start * Q_STEP, Q_STEP, count);
      dot_rows(pulls, values, VALUE_DIM, dy + start * DY_STEP, DY_STEP, count);
      weigh_queries(weights, pulls, task, statistics, LINE(deltas, 1, 0), start, count);
      add_rows(dv, VALUE_DIM, one, weights, dy + start * DY_STEP, DY_STEP, count);
      add_rows(dk, HEAD_DIM, one, pulls, task.q + start * Q_STEP, Q_STEP, count);
    }
    give_rows(key_gradient, KEYS, HEAD_DIM, task, dk, scale, task.keys);
    give_rows(value_gradient, KEYS, VALUE_DIM, task, dv, one, task.keys);
  }
}
