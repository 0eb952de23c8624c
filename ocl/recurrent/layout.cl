// What the passes through time share, whichever schedule they run in: bands.cl, resident.cl or stepwise.cl.
//
// A cell file gives the step itself. It has GATES sums for each of OUTPUTS, MEMORIES vectors that it carries (the
// first is its output), and KEPT vectors for its backward pass. Each step also takes a product of K_SIZE by COLUMNS.
//
// A work-group has room for a BAND of samples. A schedule defines:
//   OPEN                     declares the band's `memories` and `step_deltas`
//   FOR_BANDS                the work-group's bands, each from sample `first` on
//   STARTS, ENDS             whether this launch has the pass's first step, or its last
//   FOR_STEPS, FOR_BAND      this launch's steps, and this work-item's vectors of the band
//   MULTIPLY(left, pitch)    the product, between barriers; SUM_AT(row, start, at) then reads it
//   EXPECT(address)          prefetches, on a CPU, what the next step reads or writes
//   take, put, put_row       load, store and store_row for the band's memory

#include "vectors.cl"

#define GATE_COLUMNS (GATES * OUTPUTS)
#define MEMORY(m, row, at) (memories + ((m) * BAND + (row)) * MEMORY_PITCH + (at))
#define TIME(step) (REVERSE ? STEPS - 1 - (step) : (step))
#define NEXT (REVERSE ? -1 : 1)
#define LENGTH(sample) (RAGGED ? lengths[sample] : STEPS)
#define AS_VECTOR(index, row, at) \
  for (int row = index / VECTORS(OUTPUTS), at = index % VECTORS(OUTPUTS) * WIDTH, once = 1; once; once = 0)
