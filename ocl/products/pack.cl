// Copies weights into the layout that a product reads front to back. A step makes a stretch of vectors.
// With PAIR_STEP they are rounded to bfloat16, and each shares a word with the one so far after it.

#include "narrow.cl"
#include "products/packing.cl"

#define ACROSS (LANES / WIDTH)

KERNEL pack(IN(float) weights, OUT(float) packed) {
  FOR_EACH(index, PACKED_VECTORS / INNER * STRETCHES) {
    const int first = index / ACROSS % STRETCHES * STRETCH;
    const int vector = (index / (ACROSS * STRETCHES) * INNER + first) * ACROSS + index % ACROSS;
    vec lines[STRETCH];
    load_stretch(lines, weights, line_of(vector), first);
#ifdef PAIR_STEP
    vec seconds[STRETCH];
    load_stretch(seconds, weights + PAIR_STEP, line_of(vector), first);
    UNROLLED(i, STRETCH) lines[i] = with_bits(bits_of(lines[i]) >> 16 & 0xffff | bits_of(seconds[i]));
#endif
    UNROLLED(i, STRETCH) if (first + i < INNER) store(packed + (vector + i * ACROSS) * WIDTH, lines[i]);
  }
}
