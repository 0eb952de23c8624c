// Takes (OUTER, COUNT, INNER) entries from a table (OUTER, ROWS, INNER).
//
// With ALONG there is an index for each entry, and otherwise one list of COUNT serves all. With FROM_THE_END, an index
// below zero counts from there. One that is out of range gives MISSING. A step moves one entry, or BY_LINES one vector.

#include "vectors.cl"

#define PER_LINE (BY_LINES ? VECTORS(INNER) : INNER)

KERNEL gather(IN(float) table, IN(int) indices, OUT(float) entries) {
  FOR_EACH(step, OUTER * COUNT * PER_LINE) {
    const int line = step / PER_LINE, at = step % PER_LINE, outer = ONE_TABLE ? 0 : line / COUNT;
    const int given = indices[ALONG ? step : line - outer * COUNT];
    const int row = FROM_THE_END && given < 0 ? given + ROWS : given;
    const bool inside = row >= 0 && row < ROWS;
    GLOBAL const float* from = table + (outer * ROWS + (inside ? row : 0)) * INNER;
#if BY_LINES
    const vec found = load_row(from, at * WIDTH, INNER);
    store_row(entries + line * INNER, at * WIDTH, INNER, inside ? found : (vec)(MISSING));
#else
    entries[step] = inside ? from[at] : MISSING;
#endif
  }
}
