// Adds up PARTS packed partial gradients in a fixed order, and writes the total in the plain layout.
// A team makes one vector. With IN_SQUARES, a step makes a stretch of them.

#include "products/columns.cl"
#include "products/packing.cl"

KERNEL sum_parts(IN(float) parts, OUT(float) gradient) {
#if IN_SQUARES
  FOR_EACH(index, RUNS * STRETCHES) {
    const Stretch at = stretch_of(index);
    vec sums[STRETCH];
    UNROLLED(i, STRETCH) sums[i] = 0.0f;
    for (int part = 0; part < PARTS; part++)
      UNROLLED(i, STRETCH)
        if (at.first + i < RUN) sums[i] += load(parts + (part * PACKED_VECTORS + in_run(at.run, at.first + i)) * WIDTH);
    store_stretch(gradient, at.run, at.first, sums);
  }
#else
  LOCAL_ARRAY vec sums[GROUP_SIZE];
  const int vector = GROUP_ID * ACROSS + LOCAL_ID % ACROSS;
  vec sum = 0.0f;
  if (vector < PACKED_VECTORS)
    for (int part = MEMBER; part < PARTS; part += TEAM) sum += load(parts + (part * PACKED_VECTORS + vector) * WIDTH);
  sum = team_total(sum, sums);
  if (MEMBER == 0 && vector < PACKED_VECTORS) store_line(gradient, line_of(vector), sum);
#endif
}
