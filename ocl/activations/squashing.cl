// The sigmoid and tanh. Where exp overflows, each quotient is the right limit.

#include "vectors.cl"

FUNCTION vec logistic(vec x) { return 1.0f / (1.0f + exp(-x)); }

// Some drivers' tanh costs three times their exp. Near zero the quotient would lose digits, so a series serves.
// It is exactly odd, so that x and -x stay tied in MaxAbsPooling.
FUNCTION vec hyperbolic(vec x) {
  const vec square = x * x, series = x + x * square * (square * (2.0f / 15 - square * (17.0f / 315)) - 1.0f / 3);
  const vec size = 1.0f - 2.0f / (1.0f + exp(2.0f * (x < 0.0f ? -x : x)));
  return square < 0.04f ? series : x < 0.0f ? -size : size;
}
