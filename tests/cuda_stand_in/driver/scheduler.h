// Runs a kernel: one block after another, and within a block one thread at a time.
#pragma once

#include "memory.h"

namespace stand_in {

constexpr unsigned MAX_THREADS = 1024, WARP_SIZE = 32;
constexpr size_t STACK_BYTES = 512 << 10;  // a GPU thread's limit on local memory

struct Launch {
    std::string name;
    const Kernel *kernel;
    uint3 grid, block;
    std::string arguments;
};

// Where execution stands, for the checker.
struct Running {
    const Launch *launch;  // null between launches
    unsigned thread;       // its flat index in the block
    const char *stack;
    Time now = 1, launch_start, block_start;
};
inline Running running;

// Throws an Error if a thread faults.
void run_kernel(const Launch &launch);

// Ends the launch from inside the running thread.
[[noreturn]] void fault(CUresult code, const std::string &what);

}  // namespace stand_in
