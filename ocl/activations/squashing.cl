// The sigmoid and tanh, each within 4 ulp and with one division.
//
// With 2x = k ln 2 + 2h, e^2x is 2^k (1 + tanh h) / (1 - tanh h), and h is so small that three terms give its tanh.
// That is half as long a chain of dependent steps as a quotient of `exp` has, and no digits cancel near zero.

#include "vectors.cl"

// Adding this rounds to a whole number k, and leaves the exponent of 2^k in the lowest bits.
#define ROUNDS_TO_AN_EXPONENT (12582912.0f + 127)

// These bounds let NaN through.
FUNCTION vec held_between(vec x, float low, float high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

FUNCTION vec power_of_two(vec rounded) { return with_bits((bits_of(rounded) & 255) << 23); }

// For |h| <= ln 2 / 4.
FUNCTION vec small_hyperbolic(vec h) {
  const vec square = h * h;
  return (square * 0.13110386f - 0.3333127f) * (h * square) + h;
}

// Where the power overflows, the quotient is the right limit.
FUNCTION vec logistic(vec x) {
  x = held_between(x, -89.0f, 30.0f);
  const vec rounded = x * -1.442695f + ROUNDS_TO_AN_EXPONENT, k = rounded - ROUNDS_TO_AN_EXPONENT;
  // ln 2 / 2 is split, so that the first product is exact.
  const vec small = small_hyperbolic(k * -7.143034e-7f + (k * -0.34657288f + x * -0.5f));
  return (1.0f - small) / (power_of_two(rounded) * (1.0f + small) + (1.0f - small));
}

// It is exactly odd, so that x and -x stay tied in MaxAbsPooling.
FUNCTION vec hyperbolic(vec x) {
  x = held_between(x, -10.0f, 10.0f);
  const vec rounded = x * 2.88539f + ROUNDS_TO_AN_EXPONENT, k = rounded - ROUNDS_TO_AN_EXPONENT;
  const vec small = small_hyperbolic(k * -0.3465736f + x), power = power_of_two(rounded);
  return ((power + 1.0f) * small + (power - 1.0f)) / ((power - 1.0f) * small + (power + 1.0f));
}
