// Copies weights into the layout that a product reads front to back. A step makes a stretch of vectors.

#include "products/packing.cl"

#define ACROSS (LANES / WIDTH)

KERNEL pack(IN(float) weights, OUT(float) packed) {
  FOR_EACH(index, PACKED_VECTORS / INNER * STRETCHES) {
    const int first = index / ACROSS % STRETCHES * STRETCH;
    const int vector = (index / (ACROSS * STRETCHES) * INNER + first) * ACROSS + index % ACROSS;
    vec lines[STRETCH];
    load_stretch(lines, weights, line_of(vector), first);
    UNROLLED(i, STRETCH) if (first + i < INNER) store(packed + (vector + i * ACROSS) * WIDTH, lines[i]);
  }
}
