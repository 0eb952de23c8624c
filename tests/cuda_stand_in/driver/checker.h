// CUDA's rules for one access to memory by the running thread. Breaking one ends the launch.
#pragma once

#include "scheduler.h"

namespace stand_in {

enum class Kind { read, write, atomic };

namespace checker {

constexpr uint16_t SEVERAL_THREADS = MAX_THREADS;

[[noreturn, gnu::cold]] inline void report(const char *problem, const char *address, size_t bytes) {
    std::string where = "an address outside device memory";
    if (const Region *region = region_near(address)) {
        const SharedName *shared = region->shared;
        std::string name = shared ? std::string("shared array ") + shared->array : "allocation";
        where = "offset " + std::to_string(address - region->begin) + " of the " +
                std::to_string(region->size) + "-byte " + name;
    }
    fault(CUDA_ERROR_ILLEGAL_ADDRESS, problem + (": " + std::to_string(bytes)) + " bytes at " + where);
}

// Whether nothing orders an earlier access before the running thread's. A launch orders everything and a
// barrier orders its block. Nothing orders two blocks, and a shuffle orders no memory.
inline bool is_concurrent(Access earlier, const Region &region) {
    if (earlier.time == running.now) return earlier.thread != running.thread;
    return !region.shared && earlier.time >= running.launch_start && earlier.time < running.block_start;
}

// A concurrent access is kept, since it would also race with whatever this thread does next.
inline void record(Access &last, const Region &region, bool atomic) {
    if (is_concurrent(last, region))
        last.thread = SEVERAL_THREADS;
    else
        last = {running.now, uint16_t(running.thread), atomic};
}

inline bool is_initialised(const Cell &cell, const Region &region) {
    if (region.shared) return cell.write.time >= running.block_start;
    return region.fully_initialised || cell.write.time != 0;
}

// What is wrong with this access to the cell, or null.
template <Kind kind> const char *problem_with(const Cell &cell, const Region &region) {
    if (is_concurrent(cell.write, region) && !(kind == Kind::atomic && cell.write.atomic))
        return cell.write.time == running.now ? "data race with another thread's write"
                                              : "data race with another block's write";
    if (kind != Kind::read && is_concurrent(cell.read, region))
        return cell.read.time == running.now ? "data race with another thread's read"
                                             : "data race with another block's read";
    if (kind != Kind::write && !is_initialised(cell, region)) return "read of uninitialised memory";
    return nullptr;
}

inline bool is_local(const char *address) { return size_t(address - running.stack) < STACK_BYTES; }

inline bool is_constant(const char *address) {
    const Kernel &kernel = *running.launch->kernel;
    return address >= kernel.module_begin && address < kernel.module_end;
}

}  // namespace checker

template <Kind kind> [[gnu::always_inline]] inline void check_access(const void *pointer, size_t bytes) {
    using namespace checker;
    auto address = static_cast<const char *>(pointer);
    Region *region = region_near(address);
    if (!region || !region->holds(address, bytes)) {
        if (!running.launch) return;  // a module is being loaded, and noting its shared arrays' addresses
        if (is_local(address) || (kind == Kind::read && is_constant(address))) return;
        report(kind == Kind::read ? "out-of-bounds read" : "out-of-bounds write", address, bytes);
    }
    Cell *cell = region->cells_for(address, bytes);
    for (Cell *end = cell + (bytes >> region->cell_shift); cell != end; cell++) {
        if (const char *problem = problem_with<kind>(*cell, *region)) report(problem, address, bytes);
        record(kind == Kind::read ? cell->read : cell->write, *region, kind == Kind::atomic);
    }
}

}  // namespace stand_in
