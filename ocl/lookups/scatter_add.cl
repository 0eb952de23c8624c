// The adjoint of gather.cl: a table of zeros, to which the entries are added in their order.
//
// A work-group owns one of the PARTS of the rows, for one of OUTER, and goes through all its indices. Its work-items
// share the columns, so no two add to the same place.

#define IN_TEAM(i, count) for (int i = LOCAL_ID; i < (count); i += GROUP_SIZE)

FUNCTION int row_of(int index) { return index < 0 ? index + ROWS : index; }

KERNEL scatter_add(IN(float) entries, IN(int) indices, OUT(float) table) {
  const int outer = GROUP_ID / PARTS, first = GROUP_ID % PARTS * CEIL_DIV(ROWS, PARTS);
  const int end = min(ROWS, first + CEIL_DIV(ROWS, PARTS));
  GLOBAL float* own = table + outer * ROWS * INNER;
  for (int row = first; row < end; row++) IN_TEAM(i, INNER) own[row * INNER + i] = 0.0f;
  for (int line = outer * COUNT; line < (outer + 1) * COUNT; line++) {
#if ALONG
    IN_TEAM(i, INNER) {
      const int row = row_of(indices[line * INNER + i]);
      if (row >= first && row < end) own[row * INNER + i] += entries[line * INNER + i];
    }
#else
    const int row = row_of(indices[line - outer * COUNT]);
    if (row >= first && row < end) IN_TEAM(i, INNER) own[row * INNER + i] += entries[line * INNER + i];
#endif
  }
}
