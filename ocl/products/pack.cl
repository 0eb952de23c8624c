// Copies weights into the layout that a product reads front to back. A step makes one vector.

#include "products/packing.cl"

KERNEL pack(IN(float) weights, OUT(float) packed) {
  FOR_EACH(vector, PACKED_VECTORS) store(packed + vector * WIDTH, load_line(weights, line_of(vector)));
}
