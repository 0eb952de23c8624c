// Work-items take the TASKS from a shared counter until none is left, so a core that is slow or starts late holds
// nobody up. A task's result never depends on who does it.

// Each work-item draws one number too many, and the very last draw puts the counter back for the next launch.
FUNCTION int draw_task(GLOBAL int* counter) {
  const int task = atomic_inc(counter);
  if (task == TASKS + GROUP_COUNT - 1) atomic_xchg(counter, 0);
  return task;
}

#define FOR_TASKS(task) for (int task = draw_task(counter); task < TASKS; task = draw_task(counter))
