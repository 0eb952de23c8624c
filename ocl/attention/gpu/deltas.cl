// Each query's result times its gradient, as (BATCH, HEADS, QUERIES). A work-item has one query.
// With this apart, the kernels for the queries and the keys can run side by side.
//
// It adds in the order of dot_rows, so that the gradient of a query's only weight cancels exactly.

KERNEL deltas(IN(float) dys, IN(float) results, IN(int) query_lengths, OUT(float) deltas) {
  ALIGNED(const float, dys) ALIGNED(const float, results)
  FOR_EACH(at, BATCH * QUERIES * HEADS) {
    const int head = at % HEADS, query = at / HEADS % QUERIES, sample = at / HEADS / QUERIES;
    const int dy = DY_START + query * DY_STEP, result = RESULT_START + query * RESULT_STEP;
    float delta = 0.0f;
    _Pragma("unroll 32") for (int d = 0; d < VALUE_DIM; d++) delta += dys[dy + d] * results[result + d];
    deltas[(sample * HEADS + head) * QUERIES + query] = RAGGED_QUERIES && query >= query_lengths[sample] ? 0.0f : delta;
  }
}
