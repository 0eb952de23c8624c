// Backpropagation through time. See layout.cl and forward.cl. Here the recurrent weights are transposed, and
// the band's memory holds gradients.
//
// `deltas` is (BATCH, STEPS, GATE_COLUMNS): the gradient of the projected inputs. With TWO_BIASES that of the
// recurrent sums differs, and goes to `recurrent_deltas`. The weights' gradients are products of those.

KERNEL backward(FIRST_PARAMETERS, IN(float) output_gradient, IN(float) previous, IN(float) kept, IN(int) lengths,
                OUT(float) deltas, OUT(float) recurrent_deltas LAST_PARAMETERS) {
  OPEN
  FOR_BANDS {
    if (STARTS) FOR_BAND(row, at) {
      UNROLLED(m, MEMORIES) put(MEMORY(m, row, at), 0.0f);
      if (!ALL_STEPS && first + row < BATCH)
        put(MEMORY(0, row, at), load_row(output_gradient + (first + row) * OUTPUTS, at, OUTPUTS));
    }
    FOR_STEPS(done) {
      const int step = STEPS - 1 - done;
      FOR_BAND(row, at) {
        const int place = (first + row) * STEPS + TIME(step);
        vec of_input[GATES], of_output[GATES], memory[MEMORIES], keep[KEPT];
        UNROLLED(k, KEPT) EXPECT(kept + ((place - NEXT) * KEPT + k) * OUTPUTS + at);
        UNROLLED(g, GATES) EXPECT(deltas + (place - NEXT) * GATE_COLUMNS + g * OUTPUTS + at);
        if (ALL_STEPS) EXPECT(output_gradient + (place - NEXT) * OUTPUTS + at);
        UNROLLED(g, GATES) of_input[g] = of_output[g] = 0.0f;
        UNROLLED(m, MEMORIES) memory[m] = take(MEMORY(m, row, at));
        if (done) memory[0] += SUM_AT(row, 0, at);
        if (first + row < BATCH) {
          if (TIME(step) < LENGTH(first + row)) {
            if (ALL_STEPS) memory[0] += load_row(output_gradient + place * OUTPUTS, at, OUTPUTS);
            UNROLLED(k, KEPT) keep[k] = load_row(kept + (place * KEPT + k) * OUTPUTS, at, OUTPUTS);
            step_backward(keep, load_row(previous + place * OUTPUTS, at, OUTPUTS), memory, of_input, of_output);
          }
          UNROLLED(g, GATES) {
            store_row(deltas + place * GATE_COLUMNS + g * OUTPUTS, at, OUTPUTS, of_input[g]);
            if (TWO_BIASES) store_row(recurrent_deltas + place * GATE_COLUMNS + g * OUTPUTS, at, OUTPUTS, of_output[g]);
          }
        }
        UNROLLED(m, MEMORIES) put(MEMORY(m, row, at), memory[m]);
        UNROLLED(g, GATES) put_row(step_deltas + row * DELTAS_PITCH + g * OUTPUTS, at, OUTPUTS, of_output[g]);
      }
      // No step takes the last product. A GPU's has barriers, which some drivers can't compile in a branch.
      if (step || !CPU_SHAPES) { MULTIPLY(step_deltas, DELTAS_PITCH); }
    }
  }
}
