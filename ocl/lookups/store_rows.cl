// Copies (COUNT, INNER) values into the rows of a table (ROWS, INNER) that `rows` names. No row is named twice, and an
// index of ROWS names none. A step moves one entry, or on a CPU one line.

#include "vectors.cl"

// No processor guesses where the next rows lie, so their first entries are fetched so many steps ahead.
#define AHEAD 8
#define FETCHED 128

KERNEL store_rows(IN(float) values, IN(int) rows, OUT(float) table) {
#if CPU_SHAPES
  FOR_EACH(line, COUNT) {
    const int row = rows[line], coming = max(0, min(rows[min(line + AHEAD, COUNT - 1)], ROWS - 1));
    for (int at = 0; at < min(INNER, FETCHED) + WIDTH; at += WIDTH)
      prefetch((GLOBAL const uchar*)(table + coming * INNER + min(at, INNER - 1)), 1);
    if (row >= 0 && row < ROWS) for (int at = 0; at < INNER; at += WIDTH)
      store_row(table + row * INNER, at, INNER, load_row(values + line * INNER, at, INNER));
  }
#else
  FOR_EACH(step, COUNT * INNER) {
    const int row = rows[step / INNER];
    if (row >= 0 && row < ROWS) table[row * INNER + step % INNER] = values[step];
  }
#endif
}
