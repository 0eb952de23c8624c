#include "queue.h"

#include <deque>
#include <optional>
#include <thread>

namespace stand_in {
namespace {

struct Capture {
    CUstream stream;
    CUstreamCaptureMode mode;
    std::thread::id thread = std::this_thread::get_id();
    Graph graph;
    std::string spoiled_by;
};

std::deque<Operation> queue;
std::optional<Capture> capture;

// As on a GPU, a forbidden call both fails and ruins the capture.
[[noreturn]] void spoil_capture(CUresult code, const std::string &action) {
    capture->spoiled_by = action;
    throw Error{code, action + " during stream capture"};
}

void require_unspoiled(const Capture &state) {
    require(state.spoiled_by.empty(), "the capture was invalidated by " + state.spoiled_by,
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

// The default stream waits for all blocking ones, even for one that is being captured.
void refuse_default_stream_during_capture(CUstream stream) {
    if (capture && !stream && capture->stream->blocking)
        spoil_capture(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "a synchronous or default-stream call");
}

}  // namespace

bool is_capturing(CUstream stream) { return capture && capture->stream == stream; }

void submit(CUstream stream, Operation operation) {
    refuse_default_stream_during_capture(stream);
    if (is_capturing(stream)) {
        require_unspoiled(*capture);
        capture->graph.push_back(std::move(operation));
    } else {
        // One queue orders everything, which would hide the races that such a stream allows.
        require(!stream || stream->blocking, "a non-blocking stream can only capture here", CUDA_ERROR_NOT_SUPPORTED);
        queue.push_back(std::move(operation));
        last_queued++;
    }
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

void synchronize(CUstream stream) {
    refuse_default_stream_during_capture(stream);
    if (is_capturing(stream)) spoil_capture(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "waiting for the stream");
    run_queue();
    if (sticky_error.code) throw sticky_error;
}

void begin_capture(CUstream stream, CUstreamCaptureMode mode) {
    require(stream, "the default stream can't be captured", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!capture, "a capture is already under way", CUDA_ERROR_ILLEGAL_STATE);
    capture = Capture{.stream = stream, .mode = mode};
}

Graph end_capture(CUstream stream) {
    require(is_capturing(stream), "the stream is not being captured", CUDA_ERROR_ILLEGAL_STATE);
    Capture finished = std::move(*capture);
    capture.reset();
    require_unspoiled(finished);
    return std::move(finished.graph);
}

void refuse_during_strict_capture(const char *action) {
    if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
    if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL || capture->thread == std::this_thread::get_id())
        spoil_capture(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, action);
}

void discard_all_work() {
    queue.clear();
    last_finished = last_queued;
    capture.reset();
    sticky_error = {};
}

}  // namespace stand_in
