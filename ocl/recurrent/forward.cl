// A recurrent layer through all its steps. See band.cl.
//
// `projected` is (BATCH, STEPS, GATE_COLUMNS): the inputs times their weights, with the bias. `memories` is
// (MEMORIES, BATCH, UNITS); it is the start if carry[0] is set, and receives the end. With KEEPING, `previous` gets
// the output that each step started from, and `kept`, (BATCH, STEPS, KEPT, PITCH), what the cell wants kept.

#include "recurrent/band.cl"

KERNEL forward(IN(float) projected, IN(float) packed, IN(float) recurrent_bias, IN(int) lengths, IN(int) carry,
               OUT(float) memories, OUT(float) output, OUT(float) previous, OUT(float) kept, OUT(float) all_scratch) {
  GLOBAL float* scratch = all_scratch + GROUP_ID * SCRATCH;
  GLOBAL float* sums = MEMORY(MEMORIES, 0, 0);
  const int first = GROUP_ID * BAND;
  FOR_BAND(row, at) UNROLLED(m, MEMORIES) {
    const bool given = carry[0] && first + row < BATCH;
    store(MEMORY(m, row, at), given ? load_row(memories + (m * BATCH + first + row) * UNITS, at, UNITS) : (vec)(0.0f));
  }
  ROLLED(step, STEPS) {
    BARRIER();
    multiply(sums, MEMORY(0, 0, 0), PITCH, packed);
    BARRIER();
    FOR_BAND(row, at) if (first + row < BATCH) {
      const int place = (first + row) * STEPS + TIME(step);
      const bool inside = TIME(step) < LENGTH(first + row);
      vec from_input[GATES], from_output[GATES], memory[MEMORIES], keep[KEPT];
      UNROLLED(m, MEMORIES) memory[m] = load(MEMORY(m, row, at));
      if (KEEPING) store_row(previous + place * UNITS, at, UNITS, memory[0]);
      if (inside) {
        UNROLLED(g, GATES) {
          from_input[g] = load_row(projected + place * GATE_COLUMNS + g * UNITS, at, UNITS);
          from_output[g] = load_row(sums + row * SUMS_PITCH + g * UNITS, at, UNITS);
          if (TWO_BIASES) from_output[g] += load_row(recurrent_bias + g * UNITS, at, UNITS);
        }
        advance(from_input, from_output, memory, keep);
        UNROLLED(m, MEMORIES) store(MEMORY(m, row, at), memory[m]);
        if (KEEPING) UNROLLED(k, KEPT) store(kept + (place * KEPT + k) * PITCH + at, keep[k]);
      }
      if (ALL_STEPS) store_row(output + place * UNITS, at, UNITS, memory[0]);
    }
  }
  FOR_BAND(row, at) if (first + row < BATCH) {
    UNROLLED(m, MEMORIES) store_row(memories + (m * BATCH + first + row) * UNITS, at, UNITS, load(MEMORY(m, row, at)));
    if (!ALL_STEPS) store_row(output + (first + row) * UNITS, at, UNITS, load(MEMORY(0, row, at)));
  }
}
