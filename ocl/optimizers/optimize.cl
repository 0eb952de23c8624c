// One optimizer step, along the `direction` of the file that was included before this one. See chunks.cl.
//
// Each parameter brings its gradient, its weights and its moments, (MOMENTS, size). `rates` is (steps, 3), planned
// ahead by the host: the rate, and two corrections. Each work-group counts the steps in its own cell of `clocks`,
// which spares a launch that would advance a shared clock.

#include "optimizers/chunks.cl"

#define STATE_PARAMETERS(n, size, first_group, own_factor, own_decay) OUT(float) weights_##n, OUT(float) moments_##n,
#define CHOOSE_STATE(n, size, first_group, own_factor, own_decay) \
  if (GROUP_ID >= first_group) weights = weights_##n, moments = moments_##n, factor = own_factor, decay = own_decay;

KERNEL optimize(IN(float) rates, IN(float) scale, PARAMETERS(GRADIENT_PARAMETER) PARAMETERS(STATE_PARAMETERS)
                GLOBAL int* clocks) {
  FIND_CHUNK
  GLOBAL float *weights = weights_0, *moments = moments_0;
  float factor = 1.0f, decay = 0.0f;
  PARAMETERS(CHOOSE_STATE)
  const int clock = clocks[GROUP_ID];
  const float rate = factor * rates[3 * clock], corrections[2] = {rates[3 * clock + 1], rates[3 * clock + 2]};
  FOR_CHUNK(at) {
    vec weight = load_row(weights, at, length), gradient = load_row(gradients, at, length), state[MOMENTS + 1];
    UNROLLED(m, MOMENTS) state[m] = load_row(moments + m * length, at, length);
    if (CLIPPED) gradient *= scale[0];
    if (DECOUPLED_DECAY) weight -= rate * decay * weight;
    else if (decay != 0.0f) gradient += decay * weight;
    store_row(weights, at, length, weight - rate * direction(gradient, state, corrections));
    // The moments of a dead unit fade into denormals, which many CPUs compute a hundred times slower.
    UNROLLED(m, MOMENTS) store_row(moments + m * length, at, length, fabs(state[m]) < 1e-30f ? (vec)(0.0f) : state[m]);
  }
  BARRIER();
  if (LOCAL_ID == 0) clocks[GROUP_ID] = clock + 1;
}
