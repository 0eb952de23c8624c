// Runs a queue of launches, in order, on the threads that call `help` and `serve`. See pool.py, which owns them.
//
// A launch's work-groups are cut into pieces. Each thread starts with its own share of them, which keeps its data in
// its own cache from launch to launch, and then steals what others haven't begun. A launch ends when its pieces are
// done, not when all threads have arrived, so a thread that is asleep or has lost its core holds nobody up.
//
// It includes no header, since the compiler's C libraries would take minutes to build.

typedef long long int64;

#define QUEUE_LENGTH 4096
#define MOST_THREADS 1024
#define PIECES_PER_THREAD 8

// In microseconds: how long a waiting thread spins, then offers its core to others, and then naps.
#define SPINNING 4
#define YIELDING 1000
// How long a worker waits for more launches, and how long the caller goes without looking for signals.
#define LINGERING 1000
#define SLICE 50000

#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_ACQUIRE)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELEASE)
#define OWN_CACHE_LINE __attribute__((aligned(128)))

#include "system.h"

typedef struct {
  void (*kernel)(void* const* arguments, int first_group, int end_group, int groups);
  void* const* arguments;
  int groups, threads;
} Launch;

static Launch queue[QUEUE_LENGTH];
// Launches are numbered as they come. Those from `running` up to `pushed` are unfinished.
static struct { int64 value; } OWN_CACHE_LINE pushed, running, pieces_done;
// For each thread's share: a launch's number, times 256, plus how many of the share's pieces were claimed in it.
static struct { int64 value; } OWN_CACHE_LINE claims[MOST_THREADS];

// The next piece of a share, or -1 if none is left.
static int claim(int share, int64 number, int pieces) {
  int64 seen = LOAD(claims[share].value);
  for (;;) {
    const int64 next = seen < number * 256 ? number * 256 : seen;
    if (next - number * 256 >= pieces) return -1;
    if (__atomic_compare_exchange_n(&claims[share].value, &seen, next + 1, 1, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
      return (int)(next % 256);
  }
}

// Does what is unclaimed of a launch. Returns 0 if the launch is for fewer threads than this one's number.
static int take_part(int thread, int64 number) {
  const Launch launch = queue[number % QUEUE_LENGTH];
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
  if (LOAD(running.value) != number) return 1;  // the copy may be of a later launch already
  if (thread >= launch.threads) return 0;
  const int most = launch.threads == 1 ? 1 : launch.threads * PIECES_PER_THREAD;
  const int pieces = launch.groups < most ? launch.groups : most;
  const int shares = pieces < launch.threads ? pieces : launch.threads;
  int done = 0;
  for (int turn = 0; turn < shares && LOAD(running.value) == number; turn++) {
    const int share = (thread + turn) % shares, first = share * pieces / shares, end = (share + 1) * pieces / shares;
    for (int64 piece; (piece = claim(share, number, end - first)) >= 0; done++)
      launch.kernel(launch.arguments, (first + piece) * launch.groups / pieces,
                    (first + piece + 1) * launch.groups / pieces, launch.groups);
  }
  if (done && __atomic_add_fetch(&pieces_done.value, done, __ATOMIC_ACQ_REL) == pieces) {
    STORE(pieces_done.value, 0);
    STORE(running.value, number + 1);
  }
  return 1;
}

// Returns whether the counter has passed `value` within the time.
static int wait_for(int64* counter, int64 value, int64 patience) {
  for (const int64 start = microseconds(); LOAD(*counter) <= value;) {
    const int64 waited = microseconds() - start;
    if (waited > patience) return 0;
    if (waited < SPINNING) relax();
    else if (waited < YIELDING) yield_core();
    else nap();
  }
  return 1;
}

// One thread at a time may push, and must leave room in the queue.
EXPORT void push(const Launch* launches, int count) {
  for (int i = 0; i < count; i++) queue[(pushed.value + i) % QUEUE_LENGTH] = launches[i];
  STORE(pushed.value, pushed.value + count);
}

EXPORT int unfinished(void) {
  const int64 number = LOAD(running.value);
  return (int)(LOAD(pushed.value) - number);
}

// The pushing thread works until at most `leave` launches are unfinished, or a slice of time has passed.
// Returns how many are.
EXPORT int help(int leave) {
  WorkItem item;
  set_work_item(&item);
  const FloatMode mode = swap_float_mode(IEEE_MODE);
  const int64 start = microseconds();
  for (int64 number; (number = LOAD(running.value)) < pushed.value - leave && microseconds() - start < SLICE;) {
    take_part(0, number);
    wait_for(&running.value, number, SLICE);
  }
  swap_float_mode(mode);
  return unfinished();
}

// Runs launches on this thread alone, past the queue, which must be empty. It suits those of a few microseconds.
EXPORT void run_alone(const Launch* launches, int count) {
  WorkItem item;
  set_work_item(&item);
  const FloatMode mode = swap_float_mode(IEEE_MODE);
  for (const Launch* launch = launches; launch < launches + count; launch++)
    launch->kernel(launch->arguments, 0, launch->groups, launch->groups);
  swap_float_mode(mode);
}

// A worker works until it isn't needed. Returns whether that is for lack of launches.
EXPORT int serve(int thread) {
  WorkItem item;
  set_work_item(&item);
  swap_float_mode(IEEE_MODE);
  for (int64 number; wait_for(&pushed.value, number = LOAD(running.value), LINGERING);) {
    if (!take_part(thread, number)) return 0;
    while (!wait_for(&running.value, number, SLICE)) {}
  }
  return 1;
}
