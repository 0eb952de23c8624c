// COUNT tokens, each a number of TOKEN_TYPE, and a table of weights (TOKENS, FEATURES).

#include "vectors.cl"

FUNCTION bool is_token(TOKEN_TYPE given) { return given >= 0 && given < TOKENS && given == (int)given; }

// A step makes one vector. A number that is no token gives NaN, so that it can't pass unnoticed.
KERNEL look_up(IN(TOKEN_TYPE) input, IN(float) weights, OUT(float) output) {
  FOR_EACH(index, COUNT * VECTORS(FEATURES)) {
    const int place = index / VECTORS(FEATURES), at = index % VECTORS(FEATURES) * WIDTH;
    store_row(output + place * FEATURES, at, FEATURES,
              is_token(input[place]) ? load_row(weights + (int)input[place] * FEATURES, at, FEATURES) : (vec)(NAN));
  }
}

// A work-group owns some rows of the gradient, and its work-items their columns. It goes through the live samples'
// tokens in order and adds those that are its own, so the sums need no atomics.
KERNEL collect(IN(TOKEN_TYPE) input, IN(float) output_gradient, IN(int) live, OUT(float) gradient) {
  const int share = CEIL_DIV(TOKENS, GROUP_COUNT), first = GROUP_ID * share, end = min(TOKENS, first + share);
  for (int token = first; token < end; token++)
    for (int at = LOCAL_ID * WIDTH; at < FEATURES; at += GROUP_SIZE * WIDTH)
      store_row(gradient + token * FEATURES, at, FEATURES, 0.0f);
  for (int place = 0; place < live[0] * PER_SAMPLE; place++) {
    if (!(input[place] >= first && input[place] < end)) continue;
    GLOBAL const float* dy = output_gradient + place * FEATURES;
    GLOBAL float* sums = gradient + (int)input[place] * FEATURES;
    for (int at = LOCAL_ID * WIDTH; at < FEATURES; at += GROUP_SIZE * WIDTH)
      store_row(sums, at, FEATURES, load_row(sums, at, FEATURES) + load_row(dy, at, FEATURES));
  }
}
