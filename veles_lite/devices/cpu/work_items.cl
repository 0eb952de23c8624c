// OpenCL's execution model, on a thread. A kernel becomes a plain function, which ENTRY calls for one work-item
// after another. So the items of a work-group can't wait for each other, and a barrier among several is refused.

// Unless it is inlined at once, it is optimized twice: alone, and again inside ENTRY.
#define kernel static __attribute__((always_inline))
#define __kernel kernel
#define reqd_work_group_size(x, y, z)
#define work_group_size_hint(x, y, z)
#define vec_type_hint(type)
// Without barriers, no work-item can rely on what another has put in local memory.
#define local
#define __local

// The pool keeps one for each thread. Its fields are long, so the compiler knows that no array of ints overlaps them.
typedef struct { long _groups, _group, _member; global const long* _sizes; } _veles_WorkItem;
global _veles_WorkItem* veles_work_item(void) __attribute__((const));

// A launch's sizes follow its pointers. As loads, they would be read again after every store of a vector, which may
// alias anything. As calls that are const, they all merge with those that ENTRY makes first.
static __attribute__((const, noinline)) int _veles_size(global _veles_WorkItem* item, int place) {
  return item->_sizes[place];
}
#define RUN_TIME_SIZE(place) _veles_size(veles_work_item(), place)
#define _VELES_READ_SIZE(place) __asm__ volatile("" : : "r"(RUN_TIME_SIZE(place)));

#define get_work_dim() 1u
#define get_global_offset(axis) ((unsigned long)0)
#define get_num_groups(axis) ((unsigned long)((axis) ? 1 : veles_work_item()->_groups))
#define get_group_id(axis) ((unsigned long)((axis) ? 0 : veles_work_item()->_group))
#define get_local_size(axis) ((unsigned long)((axis) ? 1 : GROUP_SIZE))
#define get_local_id(axis) ((unsigned long)((axis) || GROUP_SIZE == 1 ? 0 : veles_work_item()->_member))
#define get_global_size(axis) (get_num_groups(axis) * get_local_size(axis))
#define get_global_id(axis) (get_group_id(axis) * get_local_size(axis) + get_local_id(axis))

void _veles_barrier(void) __attribute__((error("a barrier among several work-items")));
#define CLK_LOCAL_MEM_FENCE 1
#define CLK_GLOBAL_MEM_FENCE 2
#define barrier(flags) (GROUP_SIZE > 1 ? _veles_barrier() : (void)0)
#define mem_fence(flags) __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define read_mem_fence mem_fence
#define write_mem_fence mem_fence

#ifdef _WIN32
__attribute__((selectany)) constant int _fltused = 0;  // the C runtime's start-up code would define it
#define _VELES_EXPORT __attribute__((dllexport))
#else
#define _VELES_EXPORT
#endif

// Each kernel in a library has another _VELES_NAME. A const call could move above the store of `_sizes`, were the two
// in one function.
#define ENTRY(name, count, argument_list)                                                                         \
  static __attribute__((noinline)) void _veles_run(global void* global const* _arguments, int _first, int _end) { \
    global _veles_WorkItem* _item = veles_work_item();                                                            \
    RUN_TIME_SIZES(_VELES_READ_SIZE)                                                                              \
    _Pragma("unroll 1") for (int _group = _first; _group < _end; _group++)                                        \
      for (int _member = 0; _member < GROUP_SIZE; _member++) {                                                    \
        _item->_group = _group, _item->_member = _member;                                                         \
        name argument_list;                                                                                       \
      }                                                                                                           \
  }                                                                                                               \
  _VELES_EXPORT void _VELES_NAME(global void* global const* _arguments, int _first, int _end, int _groups) {      \
    global _veles_WorkItem* _item = veles_work_item();                                                            \
    _item->_groups = _groups, _item->_sizes = (global const long*)(_arguments + count);                           \
    _veles_run(_arguments, _first, _end);                                                                         \
  }
