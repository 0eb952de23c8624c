// Runs a kernel: one block after another, and within a block one warp at a time, from barrier to barrier.
#pragma once

#include "module.h"

namespace stand_in {

struct Launch {
    std::string name;
    const Kernel *kernel;
    Triple grid, block;
    size_t dynamic_shared_bytes;
    std::vector<std::string> arguments;
};

// Throws an Error if a thread faults.
void run_kernel(Module &module, const Launch &launch);

}  // namespace stand_in
