// A recurrent layer through all its steps. See band.cl.
//
// `projected` is (BATCH, STEPS, GATE_COLUMNS): the inputs times their weights, with the bias. `first_memory`
// and `last_memory` are (MEMORIES, BATCH, OUTPUTS). With KEEPING, `previous` gets
// the output that each step started from, and `kept`, (BATCH, STEPS, KEPT, PITCH), what the cell wants kept.

#include "recurrent/band.cl"

#define CARRIED(memories, m, row) (memories + ((m) * BATCH + first + (row)) * OUTPUTS)

KERNEL forward(IN(float) packed, IN(float) projected, IN(float) recurrent_bias, IN(float) first_memory, IN(int) lengths,
               OUT(float) last_memory, OUT(float) output, OUT(float) previous, OUT(float) kept,
               GLOBAL float* all_scratch) {
  GLOBAL float* scratch = all_scratch + GROUP_ID * SCRATCH;
  GLOBAL float* sums = MEMORY(MEMORIES, 0, 0);
  const int first = GROUP_ID * BAND;
  FOR_BAND(row, at) UNROLLED(m, MEMORIES) {
    const bool given = first + row < BATCH;
    store(MEMORY(m, row, at), given ? load_row(CARRIED(first_memory, m, row), at, OUTPUTS) : (vec)(0.0f));
  }
  BARRIER();
  // Each step ends in a barrier, since PoCL can't compile a loop of barriers that some work-items leave sooner.
  ROLLED(step, STEPS) {
    multiply(sums, MEMORY(0, 0, 0), PITCH, packed);
    BARRIER();
    FOR_BAND(row, at) if (first + row < BATCH) {
      const int place = (first + row) * STEPS + TIME(step);
      const bool inside = TIME(step) < LENGTH(first + row);
      vec from_input[GATES], from_output[GATES], memory[MEMORIES], keep[KEPT];
      UNROLLED(m, MEMORIES) memory[m] = load(MEMORY(m, row, at));
      if (KEEPING) store_row(previous + place * OUTPUTS, at, OUTPUTS, memory[0]);
      if (inside) {
        UNROLLED(g, GATES) {
          from_input[g] = load_row(projected + place * GATE_COLUMNS + g * OUTPUTS, at, OUTPUTS);
          from_output[g] = load_row(sums + row * SUMS_PITCH + g * OUTPUTS, at, OUTPUTS);
          if (TWO_BIASES) from_output[g] += load_row(recurrent_bias + g * OUTPUTS, at, OUTPUTS);
        }
        advance(from_input, from_output, memory, keep);
        UNROLLED(m, MEMORIES) store(MEMORY(m, row, at), memory[m]);
        if (KEEPING) UNROLLED(k, KEPT) store(kept + (place * KEPT + k) * PITCH + at, keep[k]);
      }
      if (ALL_STEPS) store_row(output + place * OUTPUTS, at, OUTPUTS, memory[0]);
    }
    BARRIER();
  }
  FOR_BAND(row, at) if (first + row < BATCH) {
    UNROLLED(m, MEMORIES) store_row(CARRIED(last_memory, m, row), at, OUTPUTS, load(MEMORY(m, row, at)));
    if (!ALL_STEPS) store_row(output + (first + row) * OUTPUTS, at, OUTPUTS, load(MEMORY(0, row, at)));
  }
}
