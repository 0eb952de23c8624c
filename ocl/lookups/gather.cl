// Takes (OUTER, COUNT, INNER) entries from a table (OUTER, ROWS, INNER).
//
// With ALONG there is an index for each entry, and otherwise one list of COUNT serves all. With FROM_THE_END, an index
// below zero counts from there. One that is out of range gives MISSING. A step moves one entry, or on a
// CPU, BY_LINES, a STRETCH of a line.

#include "vectors.cl"

// The row that an index names, or -1.
FUNCTION int row_of(int index, int rows) {
  const int row = FROM_THE_END && index < 0 ? index + rows : index;
  return row >= 0 && row < rows ? row : -1;
}

#if BY_LINES && CPU_SHAPES
// No processor guesses where the next lines lie, so they are fetched so many steps ahead.
#define AHEAD 8
#define PER_LINE CEIL_DIV(INNER, STRETCH)

KERNEL gather(IN(float) table, IN(int) indices, OUT(float) entries) {
  FOR_EACH(step, OUTER * COUNT * PER_LINE) {
    const int line = step / PER_LINE, first = step % PER_LINE * STRETCH, outer = ONE_TABLE ? 0 : line / COUNT;
    const int place = line - outer * COUNT, row = row_of(indices[place], ROWS);
    GLOBAL const float* from = table + (outer * ROWS + max(row, 0)) * INNER;
    if (PREFETCHES && PER_LINE == 1) {
      GLOBAL const float* coming = table + (outer * ROWS + max(row_of(indices[min(place + AHEAD, COUNT - 1)], ROWS), 0)) * INNER;
      for (int at = 0; at < INNER + WIDTH; at += WIDTH) prefetch((GLOBAL const uchar*)(coming + min(at, INNER - 1)), 1);
    }
    for (int at = first; at < min(first + STRETCH, INNER); at += WIDTH)
      store_row(entries + line * INNER, at, INNER, row >= 0 ? load_row(from, at, INNER) : (vec)(MISSING));
  }
}
#else
KERNEL gather(IN(float) table, IN(int) indices, OUT(float) entries) {
  FOR_EACH(step, OUTER * COUNT * INNER) {
    const int line = step / INNER, outer = ONE_TABLE ? 0 : line / COUNT;
    const int row = row_of(indices[ALONG ? step : line - outer * COUNT], ROWS);
    entries[step] = row >= 0 ? table[(outer * ROWS + row) * INNER + step % INNER] : MISSING;
  }
}
#endif
