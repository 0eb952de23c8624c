// The LSTM cell. Its gates are input, forget, candidate and output, and its memories the output and the cell.
// It keeps the gates and the cell before the step. See layout.cl.

#include "activations/squashing.cl"

FUNCTION void step_forward(const vec* from_input, const vec* from_output, vec* memory, vec* kept) {
  UNROLLED(g, 4) {
    const vec sum = from_input[g] + from_output[g];
    kept[g] = g == 2 ? hyperbolic(sum) : logistic(sum);
  }
  kept[4] = memory[1];
  memory[1] = kept[1] * memory[1] + kept[0] * kept[2];
  memory[0] = kept[3] * hyperbolic(memory[1]);
}

FUNCTION void step_backward(const vec* kept, vec previous, vec* gradient, vec* of_input, vec* of_output) {
  const vec input_gate = kept[0], forget_gate = kept[1], candidate = kept[2];
  const vec output_gate = kept[3], old_cell = kept[4];
  const vec squashed = hyperbolic(forget_gate * old_cell + input_gate * candidate);
  const vec of_cell = gradient[1] + gradient[0] * output_gate * (1.0f - squashed * squashed);
  of_input[0] = of_cell * candidate * input_gate * (1.0f - input_gate);
  of_input[1] = of_cell * old_cell * forget_gate * (1.0f - forget_gate);
  of_input[2] = of_cell * input_gate * (1.0f - candidate * candidate);
  of_input[3] = gradient[0] * squashed * output_gate * (1.0f - output_gate);
  UNROLLED(g, 4) of_output[g] = of_input[g];
  gradient[0] = 0.0f;
  gradient[1] = of_cell * forget_gate;
}
