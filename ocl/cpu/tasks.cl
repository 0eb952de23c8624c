// Work-items take `count` tasks from a shared counter until none is left, so a core that is slow or starts late holds
// nobody up. A task's result never depends on who does it.
// Each work-item draws one number too many, and the very last draw puts the counter back for the next launch.

FUNCTION int draw_task(GLOBAL int* counter, int count) {
  const int task = atomic_inc(counter);
  if (task == count + GROUP_COUNT - 1) atomic_xchg(counter, 0);
  return task;
}

// The same, but half of the work-items begin at the end and count in the upper 16 bits, so that they meet midway.
// A core then gets much the same rows from launch to launch, and finds them in its own cache.
#define DRAWS_FROM_THE_END (2 * GROUP_ID >= GROUP_COUNT)
FUNCTION int draw_from_an_end(GLOBAL int* counter, int count) {
  if (count + GROUP_COUNT > 0x7fff) return draw_task(counter, count);
  const bool from_the_end = DRAWS_FROM_THE_END;
  const int drawn = atomic_add(counter, from_the_end ? 0x10000 : 1), firsts = drawn & 0xffff, lasts = drawn >> 16;
  if (firsts + lasts == count + GROUP_COUNT - 1) atomic_xchg(counter, 0);
  return firsts + lasts >= count ? count : from_the_end ? count - 1 - lasts : firsts;
}

#define FOR_DRAWN(task, count, draw) \
  for (int task##s = (count), task = draw(counter, task##s); task < task##s; task = draw(counter, task##s))
#define FOR_TASKS(task, count) FOR_DRAWN(task, count, draw_from_an_end)

// With so many tasks, the cores end at nearly the same time, and cutting the tasks finer would only repeat work.
#define ARE_PLENTY(count) ((count) >= 8 * GROUP_COUNT)
