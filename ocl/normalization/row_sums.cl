// Sums along a row of COLUMNS, whose error doesn't grow with its length. Terms go to a Sum's `run`, which starts afresh
// after 16 of them. The runs are added up together with what each addition rounds away.

#include "rows.cl"

// Teams beyond the last row must come to the barriers too. They repeat that row, and store nothing.
#if CPU_SHAPES
#define FOR_ROWS(row) FOR_EACH(row, ROWS)
#define OWNS_ROW true
#else
#define TEAM_ID (GROUP_ID * (GROUP_SIZE / TEAM) + LOCAL_ID / TEAM)
#define FOR_ROWS(row) const int row = min(TEAM_ID, ROWS - 1);
#define OWNS_ROW (ROWS % (GROUP_SIZE / TEAM) == 0 || TEAM_ID < ROWS)
#endif

typedef struct {
  vec run, total, lost;
} Sum;

#define NEW_SUM {(vec)(0.0f), (vec)(0.0f), (vec)(0.0f)}
// A shorter row is one run: its error is small, and more runs would slow it down.
#define IS_LONG (COLUMNS > 64 * STRIDE)
#define RUN_FROM(first) (IS_LONG ? min(16 * STRIDE, COLUMNS - (first)) : COLUMNS)

// As FOR_VECTORS. `end_runs` is an expression that calls end_run for each Sum.
#define FOR_TERMS(at, end_runs)                                            \
  for (int first = 0; first < COLUMNS; first += RUN_FROM(first), end_runs) \
    FOR_VECTORS(at, first, RUN_FROM(first))

#define end_run(sum) (IS_LONG ? add_run(&sum) : (void)0)
#define total_of(sum, shared) row_sum(IS_LONG ? with_lost_added(sum) : sum.run, shared)

// Knuth's two-sum.
FUNCTION void add_run(Sum* sum) {
  const vec total = sum->total + sum->run, taken = total - sum->total;
  sum->lost += (sum->total - (total - taken)) + (sum->run - taken);
  sum->total = total, sum->run = 0.0f;
}

// After an infinite term, what was lost is NaN.
FUNCTION vec with_lost_added(Sum sum) { return sum.total + (sum.lost - sum.lost == 0.0f ? sum.lost : (vec)(0.0f)); }
