// What every entry point does around its own work: lock, check what it needs, and report errors.
#pragma once

#include <mutex>

#include "../ptx/module.h"
#include "queue.h"

namespace stand_in {

constexpr Triple MAX_BLOCK{1024, 1024, 64}, MAX_GRID{2147483647, 65535, 65535};

inline std::mutex driver_mutex;
inline thread_local Error last_error;
inline thread_local int pushed_contexts;
inline bool driver_initialised;
inline int context_references;
inline size_t kernel_launches, graph_instantiations, graph_launches;

// Checks a launch, and takes its arguments as they are now.
Operation kernel_operation(const CUDA_KERNEL_NODE_PARAMS &given);

// Each includes those before it. Clean-up needs only a context, so that it stays quiet after a fault.
enum class Needs { nothing, driver, context, healthy_context };

inline void require(Needs needs) {
    if (needs >= Needs::driver && !driver_initialised)
        throw Error{CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called"};
    if (needs >= Needs::context && !(pushed_contexts && context_references))
        throw Error{CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context"};
    if (needs >= Needs::healthy_context && sticky_error.code) throw sticky_error;
}

template <class Body> CUresult call(Needs needs, Body body) {
    std::lock_guard lock(driver_mutex);
    try {
        require(needs);
        body();
        return CUDA_SUCCESS;
    } catch (const Error &error) {
        last_error = error;
        return error.code;
    }
}

template <class Body> CUresult call(Body body) { return call(Needs::healthy_context, body); }

}  // namespace stand_in
