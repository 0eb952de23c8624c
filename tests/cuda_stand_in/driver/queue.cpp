#include "queue.h"

#include <deque>

namespace stand_in {
namespace {

std::deque<Operation> queue;

}  // namespace

void submit(CUstream stream, Operation operation) {
    // One queue orders everything, which would hide the races that such a stream allows.
    require(!stream || stream->blocking, "the stand-in lacks non-blocking streams", CUDA_ERROR_NOT_SUPPORTED);
    queue.push_back(std::move(operation));
    last_queued++;
}

void run_queue(size_t up_to) {
    for (; last_finished < up_to; last_finished++, queue.pop_front()) {
        try {
            if (!sticky_error.code) queue.front()();
        } catch (const Error &error) {
            sticky_error = error;
        }
    }
}

void synchronize() {
    run_queue();
    if (sticky_error.code) throw sticky_error;
}

void discard_all_work() {
    queue.clear();
    last_finished = last_queued;
    sticky_error = {};
}

}  // namespace stand_in
