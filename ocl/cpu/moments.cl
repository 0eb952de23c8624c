// Merges what an epilogue has measured of FILTERS columns, in PARTS of their ROWS. A part has its count, a centre, and
// the sums of the deviations from that and of their squares. Moments in veles_lite/compiler/moments.py has the results.
// A step takes one vector of columns.

#include "vectors.cl"

// With what each addition rounds away, so that the error doesn't grow with the parts.
typedef struct { vec sum, lost; } Total;

FUNCTION void add_term(Total* total, vec term) {
  const vec sum = total->sum + term, taken = sum - total->sum;
  total->lost += (total->sum - (sum - taken)) + (term - taken);
  total->sum = sum;
}

// After an infinite term, what was lost is NaN.
FUNCTION vec value_of(const Total total) {
  return total.sum + (total.lost - total.lost == (vec)(0.0f) ? total.lost : (vec)(0.0f));
}

#define OF_PART(array) load_row(array + part * FILTERS, at, FILTERS)

KERNEL moments(IN(float) counts, IN(float) centres, IN(float) sums, IN(float) squares,
               OUT(float) firsts, OUT(float) offsets, OUT(float) spreads) {
  FOR_EACH(vector, VECTORS(FILTERS)) {
    const int at = vector * WIDTH;
    const vec first = load_row(centres, at, FILTERS), zero = 0.0f;
    Total total = {zero, zero}, spread = {zero, zero};
    ROLLED(part, PARTS) add_term(&total, OF_PART(counts) * (OF_PART(centres) - first) + OF_PART(sums));
    const vec offset = value_of(total) / (float)ROWS;
    ROLLED(part, PARTS) {
      const vec shift = OF_PART(centres) - first - offset;
      add_term(&spread, OF_PART(squares) + shift * (2.0f * OF_PART(sums) + OF_PART(counts) * shift));
    }
    store_row(firsts, at, FILTERS, first);
    store_row(offsets, at, FILTERS, offset);
    store_row(spreads, at, FILTERS, value_of(spread));
  }
}
