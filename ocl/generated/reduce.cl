// Generated STATEMENTS, and REDUCTIONS of some of their values. See lanes.cl.
//
// The entries are (outer, TERMS, MIDDLE, LENGTH), and each result is (PARTS, LINES, LENGTH), where LINES is outer ×
// MIDDLE. A job takes SPAN neighbouring vectors through one part of the steps. With ALONG_LINES the lines are reduced
// too: a step is then one STRETCH, and each result is (PARTS, LINES).
//
// A TEAM of work-items shares a job's steps, and combines what they find in a fixed tree. In CPU shapes it is 1.
//
// The SUMS, which are those of floats, start afresh after each RUN of steps. The runs' totals are added up together
// with what each addition rounds away, so the error doesn't grow with the length.

#include "folds.cl"

#define STEPS (ALONG_LINES ? TERMS * STEPS_PER_LINE : TERMS)
#define BLOCKS (ALONG_LINES ? 1 : CEIL_DIV(VECTORS(LENGTH), SPAN))
#define JOBS (PARTS * LINES * BLOCKS)
#define ACROSS (GROUP_SIZE / TEAM)
// Neighbouring work-items read neighbouring entries.
#define MEMBER (ALONG_LINES ? LOCAL_ID % TEAM : LOCAL_ID / ACROSS)
#define NEXT_MEMBER (ALONG_LINES ? 1 : ACROSS)

#if CPU_SHAPES
#define FOR_JOBS(job) FOR_EACH(job, JOBS)
#else
#define FOR_JOBS(job) const int job = GROUP_ID * ACROSS + (ALONG_LINES ? LOCAL_ID / TEAM : LOCAL_ID % ACROSS);
#endif

#define DECLARE_SHARED(vector, suffix, array, value, combine, neutral) \
  LOCAL_ARRAY vector array##_shared[SPAN][GROUP_SIZE];
#define BEGIN(vector, suffix, array, value, combine, neutral) \
  vector array##_total[SPAN];                                 \
  UNROLLED(v, SPAN) array##_total[v] = neutral;
#define TAKE_IN(vector, suffix, array, value, combine, neutral) array##_total[v] = combine(array##_total[v], value);
#define BEGIN_SUM(vector, array)                \
  vector array##_sum[SPAN], array##_lost[SPAN]; \
  UNROLLED(v, SPAN) array##_sum[v] = array##_lost[v] = (vector)(0);
// Knuth's two-sum.
#define END_RUN(vector, array) UNROLLED(v, SPAN) {                                  \
  const vector sum = array##_sum[v] + array##_total[v], taken = sum - array##_sum[v]; \
  array##_lost[v] += (array##_sum[v] - (sum - taken)) + (array##_total[v] - taken); \
  array##_sum[v] = sum, array##_total[v] = (vector)(0);                             \
}
// After an infinite term, what was lost is NaN.
#define END_SUM(vector, array) UNROLLED(v, SPAN) \
  array##_total[v] = array##_sum[v] + (array##_lost[v] - array##_lost[v] == (vector)(0) ? array##_lost[v] : (vector)(0));
#define OFFER(vector, suffix, array, value, combine, neutral) \
  UNROLLED(v, SPAN) array##_shared[v][LOCAL_ID] = array##_total[v];
#define MEET(vector, suffix, array, value, combine, neutral) UNROLLED(v, SPAN) {     \
  const vector other = array##_shared[v][LOCAL_ID + distance * NEXT_MEMBER];         \
  array##_shared[v][LOCAL_ID] = array##_total[v] = combine(array##_total[v], other); \
}
#if ALONG_LINES
#define FINISH(vector, suffix, array, value, combine, neutral) \
  FOLD(combine, array##_total[0])                              \
  store_row##suffix(array + job, 0, 1, array##_total[0]);
#else
#define FINISH(vector, suffix, array, value, combine, neutral) \
  UNROLLED(v, SPAN) if (left + v * WIDTH < LENGTH)             \
    store_row##suffix(array + job / BLOCKS * LENGTH, left + v * WIDTH, LENGTH, array##_total[v]);
#endif

#ifdef STAGE
FUNCTION void STAGE(STAGE_PARAMETERS) {
#else
KERNEL reduce_lines(PARAMETERS) {
#endif
#if TEAM > 1
  REDUCTIONS(DECLARE_SHARED)
#endif
  ALL_ALIGNED
  PROLOGUE
  FOR_JOBS(job) {
    const int left = job % BLOCKS * SPAN * WIDTH, part = PARTS == 1 ? 0 : job / BLOCKS / LINES;
    const int line = job / BLOCKS - part * LINES;
    const int end = job < JOBS ? min(STEPS, (part + 1) * CEIL_DIV(STEPS, PARTS)) : 0;
    REDUCTIONS(BEGIN)
    SUMS(BEGIN_SUM)
    for (int step = part * CEIL_DIV(STEPS, PARTS) + MEMBER; step < end;) {
      const int stop = RUN ? step + min(end - step, RUN * TEAM) : end;
      for (; step < stop; step += TEAM) UNROLLED(v, SPAN) {
#if ALONG_LINES
        const uint start = ((uint)line * STEPS + step) / STEPS_PER_LINE * LENGTH;
        const int at = (uint)step % STEPS_PER_LINE * STRETCH;
#else
        const uint start = ((line / MIDDLE * STEPS + step) * MIDDLE + line % MIDDLE) * LENGTH;
        const int at = left + v * WIDTH;
        if (VECTORS(LENGTH) % SPAN != 0 && at >= LENGTH) continue;
#endif
        STATEMENTS
        REDUCTIONS(TAKE_IN)
      }
      SUMS(END_RUN)
    }
    SUMS(END_SUM)
#if TEAM > 1
    REDUCTIONS(OFFER)
    for (int distance = TEAM / 2; distance > 0; distance /= 2) {
      BARRIER();
      if (MEMBER < distance) { REDUCTIONS(MEET) }
    }
#endif
    if (MEMBER == 0 && job < JOBS) { REDUCTIONS(FINISH) }
  }
}
