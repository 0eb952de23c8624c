// Loops of the kernel dialect.

// A short loop of constant length, unrolled so that the arrays it indexes stay in registers.
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// A loop that must stay a loop: unrolling it would spill a register tile.
#define ROLLED(i, count) _Pragma("unroll 1") for (int i = 0; i < (count); i++)

// Shares `count` steps among the launch's work-items, whatever the grid.
#if CPU_SHAPES
// Each work-item takes one stretch, which suits caches.
FUNCTION int stretch_start(int item, int count) {
  const int items = GROUP_COUNT * GROUP_SIZE;
  return item * (count / items) + min(item, count % items);
}
#define FOR_EACH(i, count) \
  for (int i = stretch_start(GLOBAL_ID, count), i##_end = stretch_start(GLOBAL_ID + 1, count); i < i##_end; i++)
#else
// Neighbouring work-items take neighbouring steps, which coalesces their loads. The last stride is cut short,
// so that the counter can't overflow.
#define FOR_EACH(i, count) for (int i = GLOBAL_ID; i < (count); i += min(GROUP_COUNT * GROUP_SIZE, (count) - i))
#endif

// Shares `count` jobs among the work-groups. On a GPU there must be a group for each: a test of that would put barriers
// under a condition, which PoCL miscompiles. On a CPU a group is one work-item, and there may be any number.
#if CPU_SHAPES
#define FOR_TEAMS(job, count) FOR_EACH(job, count)
#else
#define FOR_TEAMS(job, count) for (int job = GROUP_ID, once = 1; once; once = 0)
#endif

#define CEIL_DIV(count, step) (((count) + (step) - 1) / (step))
