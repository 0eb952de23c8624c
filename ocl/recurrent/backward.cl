// Backpropagation through time. See band.cl and forward.cl. Here `packed` is the recurrent weights transposed, and
// the memory in scratch holds gradients.
//
// `deltas` is (BATCH, STEPS, GATE_COLUMNS): the gradient of the projected inputs. With TWO_BIASES that of the
// recurrent sums differs, and goes to `recurrent_deltas`. The weights' gradients are products of those.

#include "recurrent/band.cl"

#define DELTAS_PITCH (GATE_COLUMNS + WIDTH)

KERNEL backward(IN(float) packed, IN(float) output_gradient, IN(float) previous, IN(float) kept, IN(int) lengths,
                OUT(float) deltas, OUT(float) recurrent_deltas, GLOBAL float* all_scratch) {
  GLOBAL float* scratch = all_scratch + GROUP_ID * SCRATCH;
  GLOBAL float* sums = MEMORY(MEMORIES, 0, 0);
  GLOBAL float* step_deltas = sums + BAND * SUMS_PITCH;
  const int first = GROUP_ID * BAND;
  FOR_BAND(row, at) {
    UNROLLED(m, MEMORIES) store(MEMORY(m, row, at), 0.0f);
    if (!ALL_STEPS && first + row < BATCH)
      store(MEMORY(0, row, at), load_row(output_gradient + (first + row) * OUTPUTS, at, OUTPUTS));
    store(sums + row * SUMS_PITCH + at, 0.0f);
  }
  for (int step = STEPS - 1; step >= 0; step--) {
    FOR_BAND(row, at) {
      const int place = (first + row) * STEPS + TIME(step);
      vec of_input[GATES], of_output[GATES], memory[MEMORIES], keep[KEPT];
      UNROLLED(g, GATES) of_input[g] = of_output[g] = 0.0f;
      UNROLLED(m, MEMORIES) memory[m] = load(MEMORY(m, row, at));
      memory[0] += load(sums + row * SUMS_PITCH + at);
      if (first + row < BATCH) {
        if (TIME(step) < LENGTH(first + row)) {
          if (ALL_STEPS) memory[0] += load_row(output_gradient + place * OUTPUTS, at, OUTPUTS);
          UNROLLED(k, KEPT) keep[k] = load(kept + (place * KEPT + k) * PITCH + at);
          retreat(keep, load_row(previous + place * OUTPUTS, at, OUTPUTS), memory, of_input, of_output);
        }
        UNROLLED(g, GATES) {
          store_row(deltas + place * GATE_COLUMNS + g * OUTPUTS, at, OUTPUTS, of_input[g]);
          if (TWO_BIASES) store_row(recurrent_deltas + place * GATE_COLUMNS + g * OUTPUTS, at, OUTPUTS, of_output[g]);
        }
      }
      UNROLLED(m, MEMORIES) store(MEMORY(m, row, at), memory[m]);
      UNROLLED(g, GATES) store_row(step_deltas + row * DELTAS_PITCH + g * OUTPUTS, at, OUTPUTS, of_output[g]);
    }
    BARRIER();
    multiply(sums, step_deltas, DELTAS_PITCH, packed);
    BARRIER();
  }
}
