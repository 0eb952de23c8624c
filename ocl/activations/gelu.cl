// The two parts of a GELU and of its slope, with absolute errors like those of 1 + erf. Both are minimax fits in |x|, up to
// where the normal distribution's tail no longer shows beside 1.

#include "activations/squashing.cl"

#define LAST_OF_THE_TAIL 5.75f

FUNCTION vec size_in_the_tail(vec x) { return fabs(x) > LAST_OF_THE_TAIL ? LAST_OF_THE_TAIL : fabs(x); }

// The chance of a normal number above |x|. One polynomial gives its logarithm, and the other a power of two. A GELU
// waits on both, so they go by Estrin's scheme.
FUNCTION vec normal_tail(vec x) {
  const vec a = size_in_the_tail(x), a2 = a * a;
  const vec high = (-2.5687738e-4f + a * -1.3434356e-4f) + a2 * (2.8146926e-5f + a * -1.8786846e-6f);
  const vec middle = (-0.05258823f + a * 0.0072102989f) + a2 * high;
  const vec q = a * ((-1.1511075f + a * -0.45918224f) + a2 * middle);
  const vec rounded = q + (ROUNDS_TO_AN_EXPONENT - 1), r = q - (rounded - (ROUNDS_TO_AN_EXPONENT - 1)), r2 = r * r;
  const vec rest = (0.24022242f + r * 0.055507336f) + r2 * (0.009671517f + r * 0.0013264739f);
  const vec tail = (r2 * rest + (1.0f + r * 0.693147f)) * power_of_two(rounded);
  return fabs(x) > LAST_OF_THE_TAIL ? 0.0f : tail;
}

// exp(-x² / 2) over that tail.
FUNCTION vec bell_over_tail(vec x) {
  const vec a = size_in_the_tail(x), a2 = a * a;
  const vec high = (0.0021902435f + a * 0.0014554126f) + a2 * (-0.00036144027f + a * 2.829573e-05f);
  return (2.0000142f + a * 1.5955618f) + a2 * ((0.27423553f + a * -0.050177548f) + a2 * high);
}
