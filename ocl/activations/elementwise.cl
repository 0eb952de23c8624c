// An activation on its own, over COUNT values. A step handles one vector.

#include "activations/chain_rule.cl"

#if !BACKWARD
KERNEL elementwise(IN(float) input, OUT(float) output) {
  FOR_EACH(i, VECTORS(COUNT)) store_row(output, i * WIDTH, COUNT, activate(load_row(input, i * WIDTH, COUNT)));
}
#else
KERNEL elementwise(IN(float) input, IN(float) output, IN(float) output_gradient, OUT(float) input_gradient) {
  FOR_EACH(i, VECTORS(COUNT)) {
    const vec dy = load_row(output_gradient, i * WIDTH, COUNT);
    store_row(input_gradient, i * WIDTH, COUNT, chain_rule(dy, input, output, 0, i * WIDTH, COUNT));
  }
}
#endif
