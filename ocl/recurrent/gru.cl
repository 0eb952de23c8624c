// The GRU cell. Its gates are reset, update and candidate; the reset acts after the recurrent weights.
// It keeps the gates and the candidate's recurrent sum. See layout.cl.

#include "activations/squashing.cl"

FUNCTION void step_forward(const vec* from_input, const vec* from_output, vec* memory, vec* kept) {
  UNROLLED(g, 2) kept[g] = logistic(from_input[g] + from_output[g]);
  kept[2] = hyperbolic(from_input[2] + kept[0] * from_output[2]);
  kept[3] = from_output[2];
  memory[0] = kept[2] + kept[1] * (memory[0] - kept[2]);
}

FUNCTION void step_backward(const vec* kept, vec previous, vec* gradient, vec* of_input, vec* of_output) {
  const vec reset = kept[0], update = kept[1], candidate = kept[2];
  of_input[2] = gradient[0] * (1.0f - update) * (1.0f - candidate * candidate);
  of_output[2] = of_input[2] * reset;
  of_input[1] = of_output[1] = gradient[0] * (previous - candidate) * update * (1.0f - update);
  of_input[0] = of_output[0] = of_input[2] * kept[3] * reset * (1.0f - reset);
  gradient[0] *= update;
}
