// The sum, or with PRODUCT the product, of arrays of COUNT values, and the activation after it. A step is one vector.
// INPUTS(X) lists the arrays' numbers, and WANTED(X) those whose gradients the backward pass writes.

#include "activations/chain_rule.cl"

#define INPUT(n) IN(float) input_##n,
#define GRADIENT(n) , OUT(float) gradient_##n

#if !BACKWARD
#define TAKE(n) merged = n == 0 ? VALUE(n) : PRODUCT ? merged * VALUE(n) : merged + VALUE(n);
#define VALUE(n) load_row(input_##n, at, COUNT)

KERNEL merge(INPUTS(INPUT) OUT(float) output, OUT(float) unactivated) {
  FOR_EACH(i, VECTORS(COUNT)) {
    const int at = i * WIDTH;
    vec merged = 0.0f;
    INPUTS(TAKE)
    store_row(output, at, COUNT, activate(merged));
    if (STORE_UNACTIVATED) store_row(unactivated, at, COUNT, merged);
  }
}
#else
#define TIMES_OTHER(n) if (PRODUCT && n != own) share *= load_row(input_##n, at, COUNT);
#define GIVE(n)                               \
  {                                           \
    const int own = n;                        \
    vec share = dy;                           \
    INPUTS(TIMES_OTHER)                       \
    store_row(gradient_##n, at, COUNT, share); \
  }

KERNEL merge(INPUTS(INPUT) IN(float) unactivated, IN(float) output, IN(float) output_gradient WANTED(GRADIENT)) {
  FOR_EACH(i, VECTORS(COUNT)) {
    const int at = i * WIDTH;
    const vec dy = chain_rule(load_row(output_gradient, at, COUNT), unactivated, output, 0, at, COUNT);
    WANTED(GIVE)
  }
}
#endif
