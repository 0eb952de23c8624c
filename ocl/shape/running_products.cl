// Running products of floats along the middle axis of (OUTER, LENGTH, INNER), in GPU shapes. See running_totals.cl.
//
// A chunk's own product might overflow where the running one doesn't. So each product is a fraction and a power of
// two, and the chunks' products come with their exponents: with HAS_EXPONENTS x does, and then y does too.
// A work-item takes one column of one chunk.

#include "shape/chunks.cl"

#define LARGEST_EXPONENT (1 << 29)

typedef struct {
  float fraction;
  int exponent;
} Scaled;

FUNCTION void multiply(Scaled* product, float factor, int exponent) {
  int own, carried;
  const float fraction = frexp(factor, &own);
  product->fraction = frexp(product->fraction * fraction, &carried);
  product->exponent = max(-LARGEST_EXPONENT, min(product->exponent + exponent + own + carried, LARGEST_EXPONENT));
}

KERNEL running_products(IN(float) x, IN(int) x_exponents, IN(float) before, IN(int) exponents_before, OUT(float) y,
                        OUT(int) y_exponents) {
  STAGE_IN(x)
  FOR_EACH(step, OUTER * CHUNKS * INNER) {
    const int chunk = step / INNER, first = chunk % CHUNKS * CHUNK, end = first + min(CHUNK, LENGTH - first);
    Scaled product = {1.0f, 0};
    if (CHUNKS > 1 && !ENDS_ONLY && first > 0) multiply(&product, before[step - INNER], exponents_before[step - INNER]);
    for (int line = chunk / CHUNKS * LENGTH + first; line < chunk / CHUNKS * LENGTH + end; line++) {
      const int column = step % INNER, at = line * INNER + column;
      multiply(&product, load_line(x, line, column), HAS_EXPONENTS ? x_exponents[at] : 0);
      if (ENDS_ONLY) continue;
      store_line(y, line, column, HAS_EXPONENTS ? product.fraction : ldexp(product.fraction, product.exponent));
      if (HAS_EXPONENTS) y_exponents[at] = product.exponent;
    }
    if (ENDS_ONLY) y[step] = product.fraction, y_exponents[step] = product.exponent;
  }
#if !ENDS_ONLY
  STAGE_OUT(y)
#endif
}
