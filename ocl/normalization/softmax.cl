// Softmax along each row of (ROWS, COLUMNS), or its LOGARITHM, forward and backward.

#include "normalization/row_sums.cl"

#if !BACKWARD
KERNEL softmax(IN(float) input, OUT(float) output) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  FOR_ROWS(row) {
    GLOBAL const float* x = input + row * COLUMNS;
    GLOBAL float* y = output + row * COLUMNS;
    vec tops = -INFINITY;
    FOR_VECTORS(at, 0, COLUMNS) tops = fmax(tops, up_to_end(load_row(x, at, COLUMNS), at, COLUMNS, -INFINITY));
    const float top = row_max(tops, shared);
    Sum sums = NEW_SUM;
    FOR_TERMS(at, end_run(sums)) {
      const vec powers = exp(load_row(x, at, COLUMNS) - top);
      sums.run += up_to_end(powers, at, COLUMNS, 0.0f);
      if (CPU_SHAPES) store_row(y, at, COLUMNS, powers);  // a GPU computes them again sooner than it loads them
    }
    const float sum = total_of(sums, shared);
    if (OWNS_ROW) FOR_VECTORS(at, 0, COLUMNS) {
      const vec shifted = load_row(x, at, COLUMNS) - top, powers = CPU_SHAPES ? load_row(y, at, COLUMNS) : exp(shifted);
      store_row(y, at, COLUMNS, LOGARITHM ? shifted - log(sum) : powers / sum);
    }
  }
}
#else
KERNEL softmax(IN(float) output, IN(float) output_gradient, OUT(float) input_gradient) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  FOR_ROWS(row) {
    GLOBAL const float *y = output + row * COLUMNS, *dy = output_gradient + row * COLUMNS;
    Sum sums = NEW_SUM;
    FOR_TERMS(at, end_run(sums))
      sums.run += load_row(dy, at, COLUMNS) * (LOGARITHM ? (vec)(1.0f) : load_row(y, at, COLUMNS));
    const float total = total_of(sums, shared);
    if (OWNS_ROW) FOR_VECTORS(at, 0, COLUMNS) {
      const vec value = load_row(y, at, COLUMNS), own = load_row(dy, at, COLUMNS);
      const vec dx = LOGARITHM ? own - exp(value) * total : value * (own - total);
      store_row(input_gradient + row * COLUMNS, at, COLUMNS, dx);
    }
  }
}
#endif
