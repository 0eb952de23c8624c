// What the kernels do with the rows that a work-item holds. See tiles.cl.

// Adds the mask to the products with the block at `start`, and hides what the queries can't see.
FUNCTION void make_scores(Lanes* scores, const Task task, int start, int end, bool own_queries) {
  const int own_step = own_queries ? MASK_STEP : MASK_KEY_STEP, other_step = own_queries ? MASK_KEY_STEP : MASK_STEP;
  if (MASKED) FOR_LANES(v) {
    const int own = min(task.first + own_row(v), (own_queries ? QUERIES : KEYS) - 1);
    GLOBAL const float* line = task.mask + (own * own_step + (start + PLACE(0, SCORE_RUN)) * other_step);
    UNROLLED(j, HELD_SCORES) {
      const int further = PLACE(j, SCORE_RUN) - PLACE(0, SCORE_RUN);
      const float added = start + PLACE(j, SCORE_RUN) < end ? line[further * other_step] : 0.0f;
      scores[j][v] = added == -INFINITY ? added : scores[j][v] + added;
    }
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
