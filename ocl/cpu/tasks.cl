// Work-items take `count` tasks from a shared counter until none is left, so a core that is slow or starts late holds
// nobody up. A task's result never depends on who does it.
// Each work-item draws one number too many, and the very last draw puts the counter back for the next launch.

FUNCTION int draw_task(GLOBAL int* counter, int count) {
  const int task = atomic_inc(counter);
  if (task == count + GROUP_COUNT - 1) atomic_xchg(counter, 0);
  return task;
}

#define FOR_TASKS(task, count) \
  for (int task##s = (count), task = draw_task(counter, task##s); task < task##s; task = draw_task(counter, task##s))

// With so many tasks, the cores end at nearly the same time, and cutting the tasks finer would only repeat work.
#define ARE_PLENTY(count) ((count) >= 8 * GROUP_COUNT)
