// Fills a table (OUTER, ROWS, INNER) with NEUTRAL, and lets COMBINE take the entries into it in their order. With a sum,
// that is the adjoint of gather.cl.
//
// A job owns one of the PARTS of the rows, for one of OUTER, so no two add to the same place. It goes through the
// indices of one of SPLITS, each of which has a table of its own; a later launch combines those.

#include "generated/lanes.cl"

#define JOBS (SPLITS * OUTER * PARTS)

// It has the rows from `top` to `bottom` of `table`, and the lines of entries from `first` to `end`.
// Those of its place in OUTER begin at `base`.
typedef struct {
  GLOBAL float* table;
  int top, bottom, base, first, end;
} Job;

FUNCTION Job job_of(int number, GLOBAL float* tables) {
  const int outer = number / PARTS % OUTER, top = number % PARTS * CEIL_DIV(ROWS, PARTS);
  const int first = number / PARTS / OUTER * CEIL_DIV(COUNT, SPLITS);
  const Job job = {tables + number / PARTS * ROWS * INNER, top, min(ROWS, top + CEIL_DIV(ROWS, PARTS)),
                   outer * COUNT, outer * COUNT + first, outer * COUNT + min(COUNT, first + CEIL_DIV(COUNT, SPLITS))};
  return job;
}

// The row that an index names, or -1 if that is another job's.
FUNCTION int own_row(const Job job, int index) {
  const int row = index < 0 ? index + ROWS : index;
  return row >= job.top && row < job.bottom ? row : -1;
}

#if CPU_SHAPES
KERNEL scatter(IN(float) entries, IN(int) indices, OUT(float) tables) {
  FOR_EACH(number, JOBS) {
    const Job job = job_of(number, tables);
    for (int at = job.top * INNER; at < job.bottom * INNER; at++) job.table[at] = NEUTRAL;
    for (int line = job.first; line < job.end; line++) {
      GLOBAL const float* from = entries + line * INNER;
#if ALONG || INNER == 1
      for (int i = 0; i < INNER; i++) {
        const int row = own_row(job, indices[ALONG ? line * INNER + i : line - job.base]);
        if (row >= 0) job.table[row * INNER + i] = COMBINE(job.table[row * INNER + i], from[i]);
      }
#else
      const int row = own_row(job, indices[line - job.base]);
      if (row >= 0) for (int at = 0; at < INNER; at += WIDTH) {
        const vec held = load_row(job.table + row * INNER, at, INNER), entry = load_row(from, at, INNER);
        store_row(job.table + row * INNER, at, INNER, COMBINE(held, entry));
      }
#endif
    }
  }
}
#elif BY_COLUMNS
// A step does one column of a job.
KERNEL scatter(IN(float) entries, IN(int) indices, OUT(float) tables) {
  FOR_EACH(step, JOBS * INNER) {
    const Job job = job_of(step / INNER, tables);
    const int i = step % INNER;
    for (int row = job.top; row < job.bottom; row++) job.table[row * INNER + i] = NEUTRAL;
    for (int line = job.first; line < job.end; line++) {
      const int row = own_row(job, indices[ALONG ? line * INNER + i : line - job.base]);
      if (row >= 0) job.table[row * INNER + i] = COMBINE(job.table[row * INNER + i], entries[line * INNER + i]);
    }
  }
}
#else
// A work-group takes GROUP_SIZE columns of a job, and looks at as many indices at once. It marks the job's own in a
// bit mask, and each work-item then adds those in order. Its sum stays in a register until the row changes.
#define WORDS CEIL_DIV(GROUP_SIZE, 32)

KERNEL scatter(IN(float) entries, IN(int) indices, OUT(float) tables) {
  LOCAL_ARRAY int rows[GROUP_SIZE];
  LOCAL_ARRAY uint masks[WORDS];
  const Job job = job_of(GROUP_ID % JOBS, tables);
  const int i = GROUP_ID / JOBS * GROUP_SIZE + LOCAL_ID;
  int held = -1;
  float sum = 0.0f;
  if (i < INNER) for (int row = job.top; row < job.bottom; row++) job.table[row * INNER + i] = NEUTRAL;
  ROLLED(turn, CEIL_DIV(CEIL_DIV(COUNT, SPLITS), GROUP_SIZE)) {
    const int first = job.first + turn * GROUP_SIZE, line = first + LOCAL_ID;
    if (LOCAL_ID < WORDS) masks[LOCAL_ID] = 0;
    rows[LOCAL_ID] = line < job.end ? own_row(job, indices[line - job.base]) : -1;
    BARRIER();
    if (rows[LOCAL_ID] >= 0) atomic_add(masks + LOCAL_ID / 32, 1u << LOCAL_ID % 32);
    BARRIER();
    if (i < INNER) ROLLED(word, WORDS) for (uint bits = masks[word]; bits; bits &= bits - 1) {
      const int nth = 32 * word + popcount((bits & (0u - bits)) - 1);
      if (rows[nth] != held) {
        if (held >= 0) job.table[held * INNER + i] = sum;
        held = rows[nth];
        sum = job.table[held * INNER + i];
      }
      sum = COMBINE(sum, entries[(first + nth) * INNER + i]);
    }
    BARRIER();
  }
  if (held >= 0) job.table[held * INNER + i] = sum;
}
#endif
