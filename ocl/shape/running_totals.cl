// Running sums or products along the middle axis of (OUTER, LENGTH, INNER), which is cut into chunks of CHUNK lines.
//
// With ENDS_ONLY it writes only each chunk's total. `before` has the running totals of those, for the chunks to go on
// from. A work-item takes a BAND of vectors across one chunk, or, with ALONG_LANES, a chunk of a plain row.

#include "shape/chunks.cl"

#define BANDS CEIL_DIV(VECTORS(INNER), BAND)
#define NEUTRAL (MULTIPLIES ? 1 : 0)
#define COMBINED(a, b) (MULTIPLIES ? (a) * (b) : (a) + (b))

#if ALONG_LANES
// Each lane gets the value from so many lanes before it.
FUNCTION vec delayed(vec value, int lanes) {
  Floats from, to;
  from.all = value;
  UNROLLED(lane, WIDTH) to.lane[lane] = lane < lanes ? 0 : from.lane[lane - lanes];
  return to.all;
}

FUNCTION vec running_sums(vec value) {
  UNROLLED(bit, 4) if (1 << bit < WIDTH) value += delayed(value, 1 << bit);
  return value;
}

FUNCTION float last_lane(vec value) {
  Floats lanes;
  lanes.all = value;
  return lanes.lane[WIDTH - 1];
}
#endif

KERNEL running_totals(IN(float) x, IN(float) before, OUT(float) y) {
  STAGE_IN(x)
  FOR_EACH(job, OUTER * CHUNKS * BANDS) {
    const int chunk = job / BANDS, outer = chunk / CHUNKS;
    const int first = chunk % CHUNKS * CHUNK, end = first + min(CHUNK, LENGTH - first);
    const bool goes_on = !ENDS_ONLY && first > 0;
#if ALONG_LANES
    const float start = goes_on ? before[chunk - 1] : 0;
    vec total = 0;
    for (int at = first; at < end; at += WIDTH) {
      const vec value = load_row(x + outer * LENGTH, at, LENGTH), sums = ENDS_ONLY ? value : running_sums(value);
      if (!ENDS_ONLY) store_row(y + outer * LENGTH, at, LENGTH, start + (total + sums));
      total += ENDS_ONLY ? value : (vec)(last_lane(sums));
    }
    if (ENDS_ONLY) y[chunk] = last_lane(running_sums(total));
#else
    const int left = job % BANDS * BAND * WIDTH, count = min(BAND, VECTORS(INNER) - job % BANDS * BAND);
    vec starts[BAND], totals[BAND];
    for (int i = 0; i < count; i++) {
      starts[i] = goes_on ? load_row(before + (chunk - 1) * INNER, left + i * WIDTH, INNER) : (vec)(NEUTRAL);
      totals[i] = (vec)(NEUTRAL);
    }
    for (int line = outer * LENGTH + first; line < outer * LENGTH + end; line++) {
      for (int i = 0; i < count; i++) {
        totals[i] = COMBINED(totals[i], load_line(x, line, left + i * WIDTH));
        if (!ENDS_ONLY) store_line(y, line, left + i * WIDTH, COMBINED(starts[i], totals[i]));
      }
    }
    if (ENDS_ONLY) for (int i = 0; i < count; i++) store_row(y + chunk * INNER, left + i * WIDTH, INNER, totals[i]);
#endif
  }
#if !ENDS_ONLY
  STAGE_OUT(y)
#endif
}
