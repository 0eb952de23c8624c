// As scatter.cl, in GPU shapes, for many entries and a large table. The entries are taken in the order of their rows.
//
// `find_rows` gives each of COUNT lines its row, or ROWS if that is out of range. With ALONG, each entry is a line and
// each cell a row, of a table that was (outer, OWN_ROWS, OWN_INNER). A stable sort then gives the lines' `order`.
// The lines form lists of OWN_COUNT, which are sorted apart: one in all, or with ALONG one for each column of entries.
//
// In `combine_runs` a work-item takes one column through a CHUNK of lines. It puts each run of one row into the table,
// except the last, which may go on in the next chunk. Those are carried over to a launch with a line for each chunk.
// So no two work-items of a launch write one cell.

#include "generated/lanes.cl"

#define CHUNKS CEIL_DIV(COUNT, CHUNK)

FUNCTION int entry_of(int line) {
  const int list = line / OWN_COUNT;
  return ALONG ? (list / OWN_INNER * OWN_COUNT + line % OWN_COUNT) * OWN_INNER + list % OWN_INNER : line;
}

KERNEL find_rows(IN(int) indices, OUT(int) rows, OUT(float) table) {
  FOR_EACH(cell, OUTER * ROWS * INNER) table[cell] = NEUTRAL;
  FOR_EACH(line, COUNT) {
    const int index = indices[entry_of(line)], row = index < 0 ? index + OWN_ROWS : index, list = line / OWN_COUNT;
    if (row < 0 || row >= OWN_ROWS) rows[line] = ROWS;
    else rows[line] = ALONG ? (list / OWN_INNER * OWN_ROWS + row) * OWN_INNER + list % OWN_INNER : row;
  }
}

KERNEL combine_runs(IN(float) entries, IN(int) rows, IN(int) order, OUT(float) table, OUT(float) carried,
                    OUT(int) carried_rows) {
  FOR_EACH(step, OUTER * CHUNKS * INNER) {
    const int column = step % INNER, chunk = step / INNER % CHUNKS, outer = step / INNER / CHUNKS;
    GLOBAL float* cells = table + outer * ROWS * INNER + column;
    int held = ROWS;
    float total = NEUTRAL;
    ROLLED(turn, min(CHUNK, COUNT - chunk * CHUNK)) {
      const int place = chunk * CHUNK + turn, line = IS_FIRST ? place - place % OWN_COUNT + order[place] : place;
      const int row = rows[line];
      const float entry = entries[(outer * COUNT + (IS_FIRST ? entry_of(line) : line)) * INNER + column];
      if (row != held && held < ROWS) cells[held * INNER] = COMBINE(cells[held * INNER], total);
      total = row == held ? COMBINE(total, entry) : entry;
      held = row;
    }
    if (CHUNKS > 1) carried[step] = total;
    if (CHUNKS > 1 && outer == 0 && column == 0) carried_rows[chunk] = held;
    if (CHUNKS == 1 && held < ROWS) cells[held * INNER] = COMBINE(cells[held * INNER], total);
  }
}
