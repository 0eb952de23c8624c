// Loops and branches around launches, which the caller's thread runs. It is part of pool.c. See instructions.py.
//
// Brief launches run in place. Any other goes through the queue, and is done before the next instruction.

enum { LAUNCH, MOVE, COUNT, JUMP, JUMP_AT, JUMP_UNLESS, FAIL_AT, END };

typedef struct { int64 kind, target, *turn, *cell, *source, start, stride, ahead, mask; } Instruction;

// Reading the clock takes as long as a tiny launch, so it is read for only so many in a row, and then now and again.
#define TIMED_LAUNCHES 64
#define JUMPS_BETWEEN_LOOKS 16

// Goes on from `*next`. Returns 1 at END or at a failure. Returns 0 so that Python can handle signals, or with a
// launch in the queue so that it can wake the workers: at the first such launch, and as often as they may doze off.
EXPORT int run_script(const Instruction* script, int64* next, int threads) {
  WorkItem item;
  set_work_item(&item);
  const FloatMode mode = swap_float_mode(IEEE_MODE);
  const int64 start = nanoseconds();
  const int is_first = *next == 0;
  int64 place = *next, launches = 0, jumps = 0;
  int is_done = 0, pauses = work_until(0, start) > 0;
  while (!is_done && !pauses) {
    const Instruction* now = script + place++;
    switch (now->kind) {
      case LAUNCH: {
        const Launch* launch = (const Launch*)now->source;
        if (threads == 1 || launch->groups == 1) run_whole(launch);
        else if (!is_brief(launch)) {
          push(launch, 1, 1);
          pauses = is_first || nanoseconds() - start > LINGERING || work_until(0, start) > 0;
        } else if (launches++ < TIMED_LAUNCHES) run_timed(launch, nanoseconds());
        else run_whole(launch);
        break;
      }
      case MOVE: *now->cell = *now->source + now->start + ((*now->turn + now->ahead) & now->mask) * now->stride; break;
      case COUNT: *now->turn = (*now->turn + 1) & now->mask; break;
      case JUMP:
        place = now->target;
        pauses = ++jumps % JUMPS_BETWEEN_LOOKS == 0 && nanoseconds() - start > SLICE;
        break;
      case JUMP_AT: if (*now->turn == now->start) place = now->target; break;
      case JUMP_UNLESS: if (!*(const char*)*now->source) place = now->target; break;
      case FAIL_AT: is_done = *now->turn == now->start; break;
      default: is_done = 1;
    }
  }
  *next = place - is_done;
  swap_float_mode(mode);
  return is_done;
}
