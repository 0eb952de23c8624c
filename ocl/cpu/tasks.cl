// Each work-item has a share of `count` tasks: one stretch of them, with a counter on a cache line of its own. So a core
// gets the same rows from launch to launch, and finds them in its own cache. It then takes from the ends of the others'
// shares, so a core that is slow or starts late holds nobody up. A task's result never depends on who does it.

#define INTS_PER_COUNTER 32

// A number from `count` on says that none is left. Each work-item draws one such, and the very last draw puts the
// counter back for the next launch. Draws from the end count in the upper 16 bits.
FUNCTION int draw_from_a_share(GLOBAL int* counter, int count, bool from_the_end) {
  const bool has_ends = count + GROUP_COUNT <= 0x7fff;
  const int drawn = atomic_add(counter, from_the_end && has_ends ? 0x10000 : 1);
  const int lasts = has_ends ? drawn >> 16 : 0, firsts = drawn - (lasts << 16);
  if (firsts + lasts == count + GROUP_COUNT - 1) atomic_xchg(counter, 0);
  return firsts + lasts >= count ? count : from_the_end && has_ends ? count - 1 - lasts : firsts;
}

// `emptied` counts the shares that this work-item has found empty.
FUNCTION int draw_task(GLOBAL int* counters, int count, int* emptied) {
  for (; *emptied < GROUP_COUNT; ++*emptied) {
    const int share = (GROUP_ID + *emptied) % GROUP_COUNT;
    const int first = stretch_start(share, count), end = stretch_start(share + 1, count);
    const int task = first + draw_from_a_share(counters + share * INTS_PER_COUNTER, end - first, *emptied > 0);
    if (task < end) return task;
  }
  return count;
}

#define FOR_TASKS(task, count) \
  for (int task##s = (count), emptied = 0, task; (task = draw_task(counter, task##s, &emptied)) < task##s;)

// With so many tasks, the cores end at nearly the same time, and cutting the tasks finer would only repeat work.
#define ARE_PLENTY(count) ((count) >= 8 * GROUP_COUNT)
