// Copies COUNT values. A step handles one vector.

#include "vectors.cl"

KERNEL copy(IN(float) from, OUT(float) to) {
  FOR_EACH(i, VECTORS(COUNT)) store_row(to, i * WIDTH, COUNT, load_row(from, i * WIDTH, COUNT));
}
