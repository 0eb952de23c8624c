// Runs a queue of launches, in order, on the threads that call `help` and `serve`. See pool.py, which owns them.
//
// A launch's work-groups are cut into pieces. Each thread starts with its own share of them, which keeps its data in
// its own cache from launch to launch, and then steals what others haven't begun. A launch ends when its pieces are
// done, not when all threads have arrived, so a thread that is asleep or has lost its core holds nobody up.
//
// A launch that was brief when it last ran isn't shared: one thread runs it, and its brief neighbours, in a plain loop.
// Results are the same either way.
//
// It includes no system header, since the compiler's C libraries would take minutes to build.

typedef long long int64;

#define QUEUE_LENGTH 4096
#define MOST_THREADS 1024
#define PIECES_PER_THREAD 8

// In nanoseconds: how long a waiting thread spins, then offers its core to others, and then naps.
#define SPINNING 4000
#define YIELDING 1000000
// How long a worker waits for more launches, and how long the caller goes without looking for signals.
#define LINGERING 1000000
#define SLICE 50000000
// The most work that isn't worth sharing, and the most that isn't worth leaving to a worker while Python goes on.
#define BRIEF 4000
#define BRIEF_BATCH 20000

#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_ACQUIRE)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELEASE)
#define OWN_CACHE_LINE __attribute__((aligned(128)))

#include "system.h"

typedef struct {
  void (*kernel)(void* const* arguments, int first_group, int end_group, int groups);
  void* const* arguments;
  int groups, threads;
  // About how long all threads together took for its last run, or 0 if that isn't known.
  int64* time;
} Launch;

// `brief` counts the brief launches in a row from this one on, as they were when they were pushed.
typedef struct { Launch launch; int64 brief; } Entry;

static Entry queue[QUEUE_LENGTH];
// Launches are numbered as they come. Those from `running` up to `pushed` are unfinished.
static struct { int64 value; } OWN_CACHE_LINE pushed, running;
// Of the running launch: the time spent on it, times 65536, plus how many pieces are done.
static struct { int64 value; } OWN_CACHE_LINE progress;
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

static int is_brief(const Launch* launch) { return *launch->time && *launch->time < BRIEF; }

static void run_whole(const Launch* launch) { launch->kernel(launch->arguments, 0, launch->groups, launch->groups); }

static void note_time(const Launch* launch, int64 time) {
  const int64 old = *launch->time;
  // A brief launch may have been interrupted, so it takes two long runs in a row to have it shared.
  if (old && old < BRIEF - 1 && time >= BRIEF) time = BRIEF - 1;
  // A small change isn't worth taking the cache line from the other cores.
  else if (time < old * 5 / 4 && time >= old * 3 / 4) return;
  *launch->time = time | 1;
}

// Returns the time of its end.
static int64 run_timed(const Launch* launch, int64 start) {
  run_whole(launch);
  const int64 end = nanoseconds();
  note_time(launch, end - start);
  return end;
}

// Does what is unclaimed of a launch. Returns 0 if the launch is for fewer threads than this one's number.
static int take_part(int thread, int64 number) {
  const Launch launch = queue[number % QUEUE_LENGTH].launch;
  const int64 brief = queue[number % QUEUE_LENGTH].brief;
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
  if (LOAD(running.value) != number) return 1;  // the copy may be of a later launch already
  if (thread >= launch.threads) return 0;
  int64 start = nanoseconds();
  if (brief) {
    if (claim(0, number, 1) < 0) return 1;
    for (int64 next = number; next < number + brief; next++)
      start = run_timed(&queue[next % QUEUE_LENGTH].launch, start);
    STORE(running.value, number + brief);
    return 1;
  }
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
  if (!done) return 1;
  const unsigned long long own = (unsigned long long)(nanoseconds() - start) * 65536 + done;
  const unsigned long long all = __atomic_add_fetch(&progress.value, own, __ATOMIC_ACQ_REL);
  if (all % 65536 == pieces) {
    note_time(&launch, all / 65536);
    STORE(progress.value, 0);
    STORE(running.value, number + 1);
  }
  return 1;
}

// Returns whether the counter has passed `value` within the time.
static int wait_for(int64* counter, int64 value, int64 patience) {
  for (const int64 start = nanoseconds(); LOAD(*counter) <= value;) {
    const int64 waited = nanoseconds() - start;
    if (waited > patience) return 0;
    if (waited < SPINNING) relax();
    else if (waited < YIELDING) yield_core();
    else nap();
  }
  return 1;
}

// One thread at a time may push, and must leave room in the queue.
EXPORT void push(const Launch* launches, int count, int times) {
  int64 brief = 0;
  for (int place = count * times - 1; place >= 0; place--) {
    const Launch* launch = launches + place % count;
    brief = is_brief(launch) ? brief + 1 : 0;
    queue[(pushed.value + place) % QUEUE_LENGTH] = (Entry){*launch, brief};
  }
  STORE(pushed.value, pushed.value + count * times);
}

EXPORT int unfinished(void) {
  const int64 number = LOAD(running.value);
  return (int)(LOAD(pushed.value) - number);
}

// The pushing thread works until at most `leave` launches are unfinished, or a slice of time has passed since `start`.
// Returns how many are.
static int work_until(int leave, int64 start) {
  for (int64 number; (number = LOAD(running.value)) < pushed.value - leave && nanoseconds() - start < SLICE;) {
    take_part(0, number);
    wait_for(&running.value, number, SLICE);
  }
  return unfinished();
}

EXPORT int help(int leave) {
  WorkItem item;
  set_work_item(&item);
  const FloatMode mode = swap_float_mode(IEEE_MODE);
  const int left = work_until(leave, nanoseconds());
  swap_float_mode(mode);
  return left;
}

// Whether `run_alone` may take these launches, and would be done with them sooner than the queue.
EXPORT int suit_one_thread(const Launch* launches, int count, int times) {
  int64 total = 0;
  for (const Launch* launch = launches; launch < launches + count; total += *launch++->time)
    if (!is_brief(launch)) return 0;
  return !unfinished() && (times > 1 || total < BRIEF_BATCH);
}

// Whether these launches fit the queue, and were done so soon when they last ran that signals can wait for them.
static int end_soon(const Launch* launches, int count) {
  int64 total = 0;
  for (const Launch* launch = launches; launch < launches + count; total += *launch++->time)
    if (!*launch->time) return 0;
  return count <= QUEUE_LENGTH && total < LINGERING;
}

// Runs launches so many times on this thread alone, past the queue, which must be empty.
EXPORT void run_alone(const Launch* launches, int count, int times) {
  WorkItem item;
  set_work_item(&item);
  const FloatMode mode = swap_float_mode(IEEE_MODE);
  int64 now = nanoseconds();
  for (int place = 0; place < count; place++) now = run_timed(launches + place, now);
  while (--times)
    for (int place = 0; place < count; place++) run_whole(launches + place);
  swap_float_mode(mode);
}

// Returns whether it has run them.
EXPORT int run_if_brief(const Launch* launches, int count) {
  if (!suit_one_thread(launches, count, 1)) return 0;
  run_alone(launches, count, 1);
  return 1;
}

// As `run_alone`, for launches that are never shared. Reading the clock takes as long as a tiny one.
static void run_untimed(const Launch* launches, int count) {
  WorkItem item;
  set_work_item(&item);
  const FloatMode mode = swap_float_mode(IEEE_MODE);
  for (int place = 0; place < count; place++) run_whole(launches + place);
  swap_float_mode(mode);
}

// See Crew in routine.py. A move says which entry of a table follows the pieces of a batch, from where, and how fast.
typedef struct { int64 place, start, stride; } Move;
typedef struct { const Launch* launches; int64* table; } Member;
typedef struct { int64 next_piece, pieces, launch_count, move_count; const Move* moves; Member members[]; } Crew;

// A kernel. Each work-group is a member, which takes whole pieces through its own launches until none is left.
EXPORT void run_pieces(Crew* crew, int first_group, int end_group, int groups) {
  const Member member = crew->members[first_group];
  for (int64 piece; (piece = __atomic_fetch_add(&crew->next_piece, 1, __ATOMIC_RELAXED)) < crew->pieces;) {
    for (const Move* move = crew->moves; move < crew->moves + crew->move_count; move++)
      member.table[move->place] = move->start + piece * move->stride;
    for (int place = 0; place < crew->launch_count; place++) run_whole(member.launches + place);
  }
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

// Another library's OpenMP threads. They spin between its jobs, so they are ready for ours, and would take our cores.
typedef struct {
  void (*in_parallel)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int (*thread_number)(void);
} Team;

static void work_in_team(void* team) {
  WorkItem item;
  set_work_item(&item);
  const FloatMode mode = swap_float_mode(IEEE_MODE);
  const int thread = ((const Team*)team)->thread_number();
  for (int64 number; (number = LOAD(running.value)) < pushed.value && take_part(thread, number);)
    wait_for(&running.value, number, SLICE);
  swap_float_mode(mode);
}

// Runs launches to their end on so many of the team's threads, the caller's among them. The queue must be empty.
EXPORT void run_in_team(const Launch* launches, int count, Team* team, int threads) {
  int64 total = 0;
  for (int place = 0; place < count; place++) total += *launches[place].time ? *launches[place].time : BRIEF_BATCH;
  if (threads == 1 || total < BRIEF_BATCH) return run_alone(launches, count, 1);
  for (int done = 0; done < count; done += QUEUE_LENGTH / 2) {
    push(launches + done, count - done < QUEUE_LENGTH / 2 ? count - done : QUEUE_LENGTH / 2, 1);
    team->in_parallel(work_in_team, team, threads, 0);
  }
}

#include "script.c"
#include "calls.c"
#include "shortcuts.c"
