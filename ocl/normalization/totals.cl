// Adds up the parts of column_sums.cl as the gradients of a scale and a shift. A step handles one vector.
// `means` is (2, PITCH): the same, divided by the rows that count.

#include "normalization/column_sums.cl"

KERNEL totals(IN(float) parts, IN(int) live, IN(int) lengths, OUT(float) weight_gradient, OUT(float) bias_gradient,
              OUT(float) means) {
  FOR_EACH(vector, VECTORS(COLUMNS)) {
    const int at = vector * WIDTH;
    const Sums sums = add_parts(parts, at);
    store_row(weight_gradient, at, COLUMNS, sums.first);
    store_row(bias_gradient, at, COLUMNS, sums.second);
    const float count = rows_counted(live, lengths);
    store(means + at, sums.first / count);
    store(means + PITCH + at, sums.second / count);
  }
}
