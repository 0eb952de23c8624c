// What the kernels do with the rows that a work-item holds. See tiles.cl.

// Adds the mask to the products with the block at `start`, and hides what the queries can't see.
FUNCTION void make_scores(Lanes* scores, const Task task, int start, int end, bool own_queries) {
  if (MASKED) FOR_SCORES(j, v) {
    const int own = task.first + own_row(v), other = start + PLACE(j, SCORE_RUN);
    const int query = min(own_queries ? own : other, QUERIES - 1), key = min(own_queries ? other : own, KEYS - 1);
    const float added = task.mask[query * MASK_STEP + key * MASK_KEY_STEP];
    scores[j][v] = added == -INFINITY ? added : scores[j][v] + added;
  }
  const bool meets_diagonal = own_queries ? start + BLOCK - 1 > task.first : task.first + LANES - 1 > start;
  if (start + BLOCK > end || (CAUSAL && meets_diagonal)) FOR_SCORES(j, v) {
    const int own = task.first + own_row(v), other = start + PLACE(j, SCORE_RUN);
    if (other >= end || (CAUSAL && (own_queries ? other > own : own > other))) scores[j][v] = -INFINITY;
  }
}

// Stores sums × factor in a result of (BATCH, rows, HEADS, dim), and zeros from row `length` on.
FUNCTION void give_rows(GLOBAL float* result, int rows, int dim, const Task task, const Lanes* sums, const Lanes factor,
                        int length) {
  FOR_LANES(v) {
    const int row = task.first + own_row(v), run = SUM_RUN(dim);
    if (row < rows) UNROLLED(d, HELD(dim)) {
      // One test for a whole run lets it move as a vector.
      if (PLACE(dim % 4 ? d : d - d % min(run, 4), run) < dim)
        result[((task.sample * rows + row) * HEADS + task.head) * dim + PLACE(d, run)] =
            row < length ? sums[d][v] * factor[v] : 0.0f;
    }
  }
}
