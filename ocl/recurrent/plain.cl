// The plain RNN cell: the hyperbolic tangent of its one sum, which it also keeps. See layout.cl.

#include "activations/squashing.cl"

FUNCTION void step_forward(const vec* from_input, const vec* from_output, vec* memory, vec* kept) {
  memory[0] = kept[0] = hyperbolic(from_input[0] + from_output[0]);
}

FUNCTION void step_backward(const vec* kept, vec previous, vec* gradient, vec* of_input, vec* of_output) {
  of_input[0] = of_output[0] = gradient[0] * (1.0f - kept[0] * kept[0]);
  gradient[0] = 0.0f;
}
