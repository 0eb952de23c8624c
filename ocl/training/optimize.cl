// One optimizer step for many parameters, by the `update` of the file that was included before this one.
//
// PARAMETERS(X) lists them as X(number, size, first work-group). Each brings its gradient, its weights and its
// moments, (MOMENTS, size). A work-group updates CHUNK values of one parameter.
// `rates` is (steps, 2), planned ahead by the host. Each work-group counts the steps in its own cell of `clocks`,
// which spares a launch that would advance a shared clock.

#define GRADIENT_PARAMETER(n, size, first_group) IN(float) gradient_##n,
#define STATE_PARAMETERS(n, size, first_group) OUT(float) weights_##n, OUT(float) moments_##n,
#define CHOOSE(n, size, first_group)                                              \
  if (GROUP_ID >= first_group) {                                                  \
    gradients = gradient_##n, weights = weights_##n, moments = moments_##n;       \
    length = size, start = (GROUP_ID - first_group) * CHUNK;                      \
  }

KERNEL optimize(IN(float) rates, PARAMETERS(GRADIENT_PARAMETER) PARAMETERS(STATE_PARAMETERS) OUT(int) clocks) {
  GLOBAL const float* gradients = gradient_0;
  GLOBAL float *weights = weights_0, *moments = moments_0;
  int length = 0, start = 0;
  PARAMETERS(CHOOSE)
  const int clock = clocks[GROUP_ID], count = min(CHUNK, length - start);
  const float current[2] = {rates[2 * clock], rates[2 * clock + 1]};
  for (int at = start + LOCAL_ID * WIDTH; at - start < count; at += GROUP_SIZE * WIDTH) {
    vec state[MOMENTS + 1];
    UNROLLED(m, MOMENTS) state[m] = load_row(moments + m * length, at, length);
    const vec weight = update(load_row(weights, at, length), load_row(gradients, at, length), state, current);
    store_row(weights, at, length, weight);
    // The moments of a dead unit fade into denormals, which many CPUs compute a hundred times slower.
    UNROLLED(m, MOMENTS) store_row(moments + m * length, at, length, fabs(state[m]) < 1e-30f ? (vec)(0.0f) : state[m]);
  }
  BARRIER();
  if (LOCAL_ID == 0) clocks[GROUP_ID] = clock + 1;
}
