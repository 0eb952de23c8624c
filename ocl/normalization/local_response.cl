// Local response normalization along each row of (ROWS, COLUMNS). A step handles one vector.
// A value's base is K + ALPHA × the mean square of the BEFORE values before it, itself and the AFTER after it.

#include "vectors.cl"

#define ALPHA_PER_CHANNEL (ALPHA / (BEFORE + 1 + AFTER))
#define FOR_EACH_VECTOR(index) FOR_EACH(index, ROWS * VECTORS(COLUMNS))

// The vector at any place in a row. Outside it, lanes read as `outside`.
FUNCTION vec load_anywhere(GLOBAL const float* row, int at, float outside) {
  if (at >= 0 && at + WIDTH <= COLUMNS) return load(row + at);
  Floats edge;
  ROLLED(i, WIDTH) edge.lane[i] = at + i >= 0 && at + i < COLUMNS ? row[at + i] : outside;
  return edge.all;
}

#if !BACKWARD
KERNEL local_response(IN(float) input, OUT(float) output, OUT(float) bases) {
  FOR_EACH_VECTOR(index) {
    const int start = index / VECTORS(COLUMNS) * COLUMNS, at = index % VECTORS(COLUMNS) * WIDTH;
    vec squares = 0.0f;
    for (int i = -BEFORE; i <= AFTER; i++) {
      const vec x = load_anywhere(input + start, at + i, 0.0f);
      squares += x * x;
    }
    const vec base = K + ALPHA_PER_CHANNEL * squares;
    store_row(bases + start, at, COLUMNS, base);
    store_row(output + start, at, COLUMNS, load_row(input + start, at, COLUMNS) * exp(-BETA * log(base)));
  }
}
#else
KERNEL local_response(IN(float) input, IN(float) output, IN(float) bases, IN(float) output_gradient,
                      OUT(float) input_gradient) {
  FOR_EACH_VECTOR(index) {
    const int start = index / VECTORS(COLUMNS) * COLUMNS, at = index % VECTORS(COLUMNS) * WIDTH;
    vec sum = 0.0f;
    for (int i = -AFTER; i <= BEFORE; i++)
      sum += load_anywhere(output_gradient + start, at + i, 0.0f) * load_anywhere(output + start, at + i, 0.0f) /
             load_anywhere(bases + start, at + i, 1.0f);
    const vec x = load_row(input + start, at, COLUMNS), dy = load_row(output_gradient + start, at, COLUMNS);
    const vec scale = exp(-BETA * log(load_anywhere(bases + start, at, 1.0f)));
    store_row(input_gradient + start, at, COLUMNS, dy * scale - 2.0f * ALPHA_PER_CHANNEL * BETA * x * sum);
  }
}
#endif
