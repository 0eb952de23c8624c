// The kernel dialect, in OpenCL C. Every kernel is compiled after this file, and after its launch's constants.
// docs/writing-a-unit.md lists what the dialect offers.

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
#define FUNCTION static inline __attribute__((always_inline))

#define GLOBAL global
#define IN(type) global const type* restrict
#define OUT(type) global type* restrict
#define LOCAL_ARRAY local __attribute__((aligned(WIDTH > 4 ? 4 * WIDTH : 16)))
#define LOCAL local
#define ALIGNED(type, name)

#define GLOBAL_ID ((int)get_global_id(0))
#define GROUP_ID ((int)get_group_id(0))
#define GROUP_COUNT ((int)get_num_groups(0))

#if GROUP_SIZE == 1
#define LOCAL_ID 0
#define BARRIER()
#else
#define LOCAL_ID ((int)get_local_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif

// Every source ends in this. A driver finds the kernel and counts its arguments itself; the cpu device calls it here.
#ifndef ENTRY
#define ENTRY(name, count, argument_list)
#endif

#include "loops.cl"
