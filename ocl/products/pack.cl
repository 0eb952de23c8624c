// Copies weights into the layout that a product reads front to back. A step makes a stretch of vectors.
// With PAIR_STEP they are rounded to bfloat16, and each shares a word with the one so far after it.

#include "narrow.cl"
#include "products/packing.cl"

KERNEL pack(IN(float) weights, OUT(float) packed) {
  FOR_EACH(index, RUNS * STRETCHES) {
    const Stretch at = stretch_of(index);
    vec lines[STRETCH];
    load_stretch(lines, weights, at.run, at.first);
#ifdef PAIR_STEP
    vec seconds[STRETCH];
    load_stretch(seconds, weights + PAIR_STEP, at.run, at.first);
    UNROLLED(i, STRETCH) lines[i] = with_bits(bits_of(lines[i]) >> 16 & 0xffff | bits_of(seconds[i]));
#endif
    UNROLLED(i, STRETCH) if (at.first + i < RUN) store(packed + in_run(at.run, at.first + i) * WIDTH, lines[i]);
  }
}
