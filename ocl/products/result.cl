// What becomes of a product's sums on their way to memory: bias, activation, and one choice per window.
//
// TARGET is the Image of the sums. If it is pooled, each window keeps either its best value (RANK is defined),
// or the one that `picks` names. If it is plain, each sum is a window of its own.
// A product calls open_window, then consider for each sum of the window, then close_window.

#include "activations/chain_rule.cl"
#include "pooling/selection.cl"
#include "products/image.cl"

#define RESULT_READS IN(float) bias, IN(int) picks, IN(int) live
#define RESULT_WRITES OUT(float) output, OUT(float) unactivated, OUT(int) offsets
#define RESULT_ARGUMENTS {bias, picks, live, output, unactivated, offsets}

typedef struct {
  GLOBAL const float* bias;
  GLOBAL const int* picks;
  GLOBAL const int* live;
  GLOBAL float* output;
  GLOBAL float* unactivated;
  GLOBAL int* offsets;
} Result;

// `first` is the group's first channel, and `at` the vector's place among the group's FILTERS.
typedef struct {
  int stored, first, at;
  vec bias, value, unactivated;
  ivec offset;
} Window;

FUNCTION Window open_window(const Result result, int stored_pixel, int first, int at) {
  Window window;
  window.stored = stored_pixel + first;
  window.first = first;
  window.at = at;
  window.bias = BIASED ? load_row(result.bias + first, at, FILTERS) : (vec)(0.0f);
  window.value = window.unactivated = 0.0f;
  window.offset = PICKING ? load_row_ints(result.picks + window.stored, at, FILTERS) : (ivec)(0);
  return window;
}

FUNCTION Window consider(Window window, bool is_first, vec sum, int pixel) {
  const ivec offset = pixel + window.first + window.at + LANE_NUMBERS;
  const vec unactivated = BIASED ? sum + window.bias : sum, value = activate(unactivated);
#if PICKING
  window.value = offset == window.offset ? value : window.value;
#elif defined(RANK)
  const ivec wins = is_first ? (ivec)(-1) : (ivec)(BEATS(value, window.value));
  window.value = wins ? value : window.value;
  window.unactivated = wins ? unactivated : window.unactivated;
  window.offset = wins ? offset : window.offset;
#else
  window.value = value;
  window.unactivated = unactivated;
#endif
  return window;
}

// STORE_UNACTIVATED and STORE_OFFSETS are NEVER, ALWAYS, or IN_TRAINING for what only a backward pass reads.
#define NEVER false
#define ALWAYS true
#define IN_TRAINING (result.live[1] != 0)

FUNCTION void close_window(const Result result, const Window window) {
  store_row(result.output + window.stored, window.at, FILTERS, window.value);
  if (STORE_UNACTIVATED) store_row(result.unactivated + window.stored, window.at, FILTERS, window.unactivated);
  if (STORE_OFFSETS) store_row_ints(result.offsets + window.stored, window.at, FILTERS, window.offset);
}

// For a plain target of one group, such as a matrix with FILTERS columns.
FUNCTION void deliver(const Result result, int row, int at, vec sum) {
  close_window(result, consider(open_window(result, row * FILTERS, 0, at), true, sum, 0));
}
