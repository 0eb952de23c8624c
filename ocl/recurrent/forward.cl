// A recurrent layer through all its steps. See layout.cl.
//
// `projected` is (BATCH, STEPS, GATE_COLUMNS): the inputs times their weights, with the bias. `first_memory`
// and `last_memory` are (MEMORIES, BATCH, OUTPUTS). With KEEPING, `previous` gets
// the output that each step started from, and `kept`, (BATCH, STEPS, KEPT, OUTPUTS), what the cell wants kept.

#define CARRIED(memories, m, row) (memories + ((m) * BATCH + first + (row)) * OUTPUTS)

KERNEL forward(FIRST_PARAMETERS, IN(float) projected, IN(float) recurrent_bias, IN(float) first_memory, IN(int) lengths,
               OUT(float) last_memory, OUT(float) output, OUT(float) previous, OUT(float) kept LAST_PARAMETERS) {
  OPEN
  FOR_BANDS {
    if (STARTS) FOR_BAND(row, at) UNROLLED(m, MEMORIES) {
      const bool live = first + row < BATCH;
      put(MEMORY(m, row, at), live ? load_row(CARRIED(first_memory, m, row), at, OUTPUTS) : (vec)(0.0f));
    }
    FOR_STEPS(step) {
      MULTIPLY(memories, MEMORY_PITCH);
      FOR_BAND(row, at) if (first + row < BATCH) {
        const int place = (first + row) * STEPS + TIME(step);
        const bool inside = TIME(step) < LENGTH(first + row);
        vec from_input[GATES], from_output[GATES], memory[MEMORIES], keep[KEPT];
        UNROLLED(g, GATES) EXPECT(projected + (place + NEXT) * GATE_COLUMNS + g * OUTPUTS + at);
        if (KEEPING) UNROLLED(k, KEPT) EXPECT(kept + ((place + NEXT) * KEPT + k) * OUTPUTS + at);
        if (KEEPING) EXPECT(previous + (place + NEXT) * OUTPUTS + at);
        if (ALL_STEPS) EXPECT(output + (place + NEXT) * OUTPUTS + at);
        UNROLLED(m, MEMORIES) memory[m] = take(MEMORY(m, row, at));
        if (KEEPING) store_row(previous + place * OUTPUTS, at, OUTPUTS, memory[0]);
        if (inside) {
          UNROLLED(g, GATES) {
            from_input[g] = load_row(projected + place * GATE_COLUMNS + g * OUTPUTS, at, OUTPUTS);
            from_output[g] = SUM_AT(row, g * OUTPUTS, at);
            if (TWO_BIASES) from_output[g] += load_row(recurrent_bias + g * OUTPUTS, at, OUTPUTS);
          }
          step_forward(from_input, from_output, memory, keep);
          UNROLLED(m, MEMORIES) put(MEMORY(m, row, at), memory[m]);
          if (KEEPING) UNROLLED(k, KEPT) store_row(kept + (place * KEPT + k) * OUTPUTS, at, OUTPUTS, keep[k]);
        }
        if (ALL_STEPS) store_row(output + place * OUTPUTS, at, OUTPUTS, memory[0]);
      }
      END_STEP;
    }
    if (ENDS) FOR_BAND(row, at) if (first + row < BATCH) {
      UNROLLED(m, MEMORIES) store_row(CARRIED(last_memory, m, row), at, OUTPUTS, take(MEMORY(m, row, at)));
      if (!ALL_STEPS) store_row(output + (first + row) * OUTPUTS, at, OUTPUTS, take(MEMORY(0, row, at)));
    }
  }
}
