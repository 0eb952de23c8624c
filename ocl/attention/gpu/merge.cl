// Joins what forward.cl has found for each of the SPLITS of the keys. A work-item has one entry of the result.
// A split with nothing to attend to has 0 as its inverse.

#define RESULT_SIZE (BATCH * QUERIES * HEADS * VALUE_DIM)
#define STATISTICS_SIZE (BATCH * HEADS * 2 * QUERIES)
#define FOR_SPLITS(split) _Pragma("unroll 16") for (int split = 0; split < SPLITS; split++)

KERNEL merge(IN(float) parts, IN(float) part_statistics, OUT(float) result, OUT(float) statistics) {
  FOR_EACH(at, RESULT_SIZE) {
    const int head = at / VALUE_DIM % HEADS, row = at / VALUE_DIM / HEADS;
    const int of_top = (row / QUERIES * HEADS + head) * 2 * QUERIES + row % QUERIES, of_inverse = of_top + QUERIES;
    float top = -INFINITY, total = 0.0f, sum = 0.0f;
    FOR_SPLITS(split) {
      GLOBAL const float* own = part_statistics + split * STATISTICS_SIZE;
      const float own_top = own[of_top];
      top = fmax(top, own[of_inverse] == 0.0f ? -INFINITY : own_top);
    }
    FOR_SPLITS(split) {
      GLOBAL const float* own = part_statistics + split * STATISTICS_SIZE;
      const float inverse = own[of_inverse], shifted = own[of_top] - top;
      const float weight = exp(inverse == 0.0f ? -INFINITY : shifted) / (inverse == 0.0f ? 1.0f : inverse);
      total += weight;
      sum += weight * parts[split * RESULT_SIZE + at];
    }
    const float inverse = total == 0.0f ? 0.0f : 1.0f / total;
    result[at] = sum * inverse;
    if (at % VALUE_DIM == 0) statistics[of_top] = top == -INFINITY ? 0.0f : top, statistics[of_inverse] = inverse;
  }
}
