// The device's work, which waits in one queue for all streams until the host asks for a result.
#pragma once

#include <functional>

#include "error.h"

struct CUstream_st {
    bool blocking;
};

namespace stand_in {

using Operation = std::function<void()>;

void submit(CUstream stream, Operation operation);

// Operations are numbered from 1 as they are queued.
inline size_t last_queued, last_finished;

// A fault becomes `sticky_error`, and drops the rest of the queue.
void run_queue(size_t up_to = last_queued);
inline Error sticky_error;

// Runs the whole queue, and throws any fault.
void synchronize();

void discard_all_work();

}  // namespace stand_in
