// Layer normalization of each row of (ROWS, COLUMNS).
// `statistics` is (ROWS, 3): the mean in two terms, and 1 / the standard deviation.

#include "normalization/row_sums.cl"

#define AT(matrix, row, at) load_row(matrix + (row) * COLUMNS, at, COLUMNS)
#define STANDARD(row, at) \
  ((AT(input, row, at) - statistics[3 * row] - statistics[3 * row + 1]) * statistics[3 * row + 2])

#if !BACKWARD
KERNEL layer_norm(IN(float) input, IN(float) weights, IN(float) bias, OUT(float) output, OUT(float) statistics) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  FOR_ROWS(row) {
    Sum sums = NEW_SUM, rests = NEW_SUM, squares = NEW_SUM;
    FOR_TERMS(at, end_run(sums)) sums.run += AT(input, row, at);
    const float centre = total_of(sums, shared) / COLUMNS;
    FOR_TERMS(at, (end_run(rests), end_run(squares))) {
      const vec deviation = up_to_end(AT(input, row, at) - centre, at, COLUMNS, 0.0f);
      rests.run += deviation;
      squares.run += deviation * deviation;
    }
    // What rounding took from the first mean.
    const float rest = total_of(rests, shared) / COLUMNS;
    const float variance = total_of(squares, shared) / COLUMNS - rest * rest;
    const float scale = 1.0f / sqrt((variance < 0.0f ? 0.0f : variance) + EPSILON);
    if (OWNS_ROW) FOR_VECTORS(at, 0, COLUMNS)
      store_row(output + row * COLUMNS, at, COLUMNS,
                (AT(input, row, at) - centre - rest) * scale * AT(weights, 0, at) + AT(bias, 0, at));
    if (OWNS_ROW && MEMBER == 0)
      statistics[3 * row] = centre, statistics[3 * row + 1] = rest, statistics[3 * row + 2] = scale;
  }
}
#else
KERNEL layer_norm(IN(float) input, IN(float) statistics, IN(float) weights, IN(float) output_gradient,
                  OUT(float) input_gradient) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  FOR_ROWS(row) {
    Sum sums = NEW_SUM, products = NEW_SUM;
    FOR_TERMS(at, (end_run(sums), end_run(products))) {
      const vec scaled = AT(output_gradient, row, at) * AT(weights, 0, at);
      sums.run += scaled;
      products.run += up_to_end(scaled * STANDARD(row, at), at, COLUMNS, 0.0f);
    }
    const float mean = total_of(sums, shared) / COLUMNS, along = total_of(products, shared) / COLUMNS;
    if (OWNS_ROW) FOR_VECTORS(at, 0, COLUMNS) {
      const vec scaled = AT(output_gradient, row, at) * AT(weights, 0, at);
      store_row(input_gradient + row * COLUMNS, at, COLUMNS,
                (scaled - mean - STANDARD(row, at) * along) * statistics[3 * row + 2]);
    }
  }
}
#endif
