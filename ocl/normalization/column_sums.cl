// Two sums down each column of (ROWS, COLUMNS), over the rows that count: those of live samples, and with RAGGED only
// those before a sequence's end. ColumnSums in units/layers/normalization/column_sums.py gives the constants.
//
// In a first launch, a team sums SPAN neighbouring vectors over one part of the rows, into (PARTS, 2, PITCH).
// A second launch adds the parts.

#include "products/columns.cl"

#define PITCH (VECTORS(COLUMNS) * WIDTH)
#define GROUPS_ACROSS CEIL_DIV(VECTORS(COLUMNS), ACROSS * SPAN)
#define PART (GROUP_ID / GROUPS_ACROSS)
#define PART_ROWS CEIL_DIV(ROWS, PARTS)

#define COUNTS(row) \
  ((row) < live[0] * ROWS_PER_SAMPLE && (!RAGGED || (row) % ROWS_PER_SAMPLE < lengths[(row) / ROWS_PER_SAMPLE]))

#define FOR_OWN_ROWS(row) \
  for (int row = PART * PART_ROWS + MEMBER; row < min(ROWS, (PART + 1) * PART_ROWS); row += TEAM) if (COUNTS(row))

// Where this work-item's vector v lies. Past the last column, it is the last vector again.
#define OWN_VECTOR(v) ((GROUP_ID % GROUPS_ACROSS * ACROSS + LOCAL_ID % ACROSS) * SPAN + (v))
#define OWN_COLUMN(v) (min(OWN_VECTOR(v), VECTORS(COLUMNS) - 1) * WIDTH)

typedef struct { vec first, second; } Sums;

FUNCTION void store_part(GLOBAL float* parts, int v, const Sums sums, LOCAL vec* shared) {
  UNROLLED(which, 2) {
    const vec total = team_total(which ? sums.second : sums.first, shared);
    if (MEMBER == 0 && OWN_VECTOR(v) < VECTORS(COLUMNS))
      store(parts + (2 * PART + which) * PITCH + OWN_COLUMN(v), total);
    BARRIER();
  }
}

FUNCTION Sums add_parts(GLOBAL const float* parts, int at) {
  Sums sums;
  sums.first = sums.second = 0.0f;
  for (int part = 0; part < PARTS; part++) {
    sums.first += load(parts + 2 * part * PITCH + at);
    sums.second += load(parts + (2 * part + 1) * PITCH + at);
  }
  return sums;
}

FUNCTION float rows_counted(GLOBAL const int* live, GLOBAL const int* lengths) {
  int count = RAGGED ? 0 : live[0] * ROWS_PER_SAMPLE;
  if (RAGGED) for (int sample = 0; sample < live[0]; sample++) count += lengths[sample];
  return max(1, count);
}
