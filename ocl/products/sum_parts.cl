// Adds up PARTS packed partial gradients in a fixed order, and writes the total in the plain layout.
// A team makes one vector.

#include "products/columns.cl"
#include "products/packing.cl"

KERNEL sum_parts(IN(float) parts, OUT(float) gradient) {
  LOCAL_ARRAY vec sums[GROUP_SIZE];
  const int vector = GROUP_ID * ACROSS + LOCAL_ID % ACROSS;
  vec sum = 0.0f;
  if (vector < PACKED_VECTORS)
    for (int part = MEMBER; part < PARTS; part += TEAM) sum += load(parts + (part * PACKED_VECTORS + vector) * WIDTH);
  sum = team_total(sum, sums);
  if (MEMBER == 0 && vector < PACKED_VECTORS) store_line(gradient, line_of(vector), sum);
}
