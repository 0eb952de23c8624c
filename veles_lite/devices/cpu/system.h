// What pool.c needs of the operating system and of the processor.

// Room for a thread's work-item, which kernels fill and read. See work_items.cl.
typedef struct { int64 fields[4]; } WorkItem;

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
int SwitchToThread(void);
unsigned TlsAlloc(void);
void* TlsGetValue(unsigned slot);
int TlsSetValue(unsigned slot, void* value);

// The shortest sleep may take 15 ms, so a nap is only a yield.
static void yield_core(void) { SwitchToThread(); }
static void nap(void) { SwitchToThread(); }

// _Thread_local would need the C runtime's start-up code.
static unsigned slot;
EXPORT void start(void) { slot = TlsAlloc(); }
static void set_work_item(WorkItem* item) { TlsSetValue(slot, item); }
EXPORT WorkItem* veles_work_item(void) { return TlsGetValue(slot); }
#else
#define EXPORT
int sched_yield(void);
int usleep(unsigned microseconds);

static void yield_core(void) { sched_yield(); }
static void nap(void) { usleep(50); }

static _Thread_local WorkItem* work_item;
EXPORT void start(void) {}
static void set_work_item(WorkItem* item) { work_item = item; }
EXPORT WorkItem* veles_work_item(void) { return work_item; }
#endif

// A library may have set one thread to flush denormals, and results must not depend on which thread computes them.
typedef unsigned long long FloatMode;

#ifdef __x86_64__
#define IEEE_MODE 0x1f80
static FloatMode swap_float_mode(FloatMode mode) {
  const FloatMode old = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode);
  return old;
}

static void relax(void) { __builtin_ia32_pause(); }
// Right within a factor of two, which is enough for deciding how to wait and what to share.
static int64 nanoseconds(void) { return __builtin_ia32_rdtsc() / 3; }
#else
#define IEEE_MODE 0
static FloatMode swap_float_mode(FloatMode mode) {
  const FloatMode old = __builtin_arm_rsr64("fpcr");
  __builtin_arm_wsr64("fpcr", mode);
  return old;
}

static void relax(void) { __builtin_arm_isb(15); }
static int64 nanoseconds(void) {
  return __builtin_arm_rsr64("cntvct_el0") * (1e9 / (__builtin_arm_rsr64("cntfrq_el0") | 1));
}
#endif
