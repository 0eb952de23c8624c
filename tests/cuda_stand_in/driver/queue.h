// The device's work, which waits in one queue for all streams until the host asks for a result.
#pragma once

#include <functional>
#include <vector>

#include "error.h"

struct CUstream_st {
    bool blocking;
};

namespace stand_in {

using Operation = std::function<void()>;
using Graph = std::vector<Operation>;

// Queues the operation, or adds it to the graph if the stream is being captured.
void submit(CUstream stream, Operation operation);

// Operations are numbered from 1 as they are queued.
inline size_t last_queued, last_finished;

// A fault becomes `sticky_error`, and drops the rest of the queue.
void run_queue(size_t up_to = last_queued);
inline Error sticky_error;

// Runs the queue on behalf of a call that waits for `stream`, and throws any fault.
void synchronize(CUstream stream);

void begin_capture(CUstream stream, CUstreamCaptureMode mode);
Graph end_capture(CUstream stream);
bool is_capturing(CUstream stream);

// For calls that may wait for the device, such as cuMemAlloc, which only relaxed capture allows.
void refuse_during_strict_capture(const char *action);

void discard_all_work();

}  // namespace stand_in
