// The backward step of the activation whose file was included before this one. With none, both are the identity.

#include "vectors.cl"

#if !ACTIVATED
FUNCTION vec activate(vec x) { return x; }
#endif

// The gradient of one vector's inputs. `inputs` is null unless SLOPE_NEEDS_INPUT.
FUNCTION vec chain_rule(vec dy, GLOBAL const float* inputs, GLOBAL const float* outputs, int row, int at, int length) {
#if ACTIVATED
  const vec y = load_row(outputs + row, at, length);
  const vec factor = slope(SLOPE_NEEDS_INPUT ? load_row(inputs + row, at, length) : y, y);
  // A flat stretch stops the gradient, even an infinite one.
  return factor == 0.0f ? (vec)(0.0f) : dy * factor;
#else
  return dy;
#endif
}
