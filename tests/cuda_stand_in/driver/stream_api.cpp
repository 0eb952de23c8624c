// Entry points for streams, events and graphs.
#include <chrono>
#include <memory>
#include <set>
#include <utility>

#include "api.h"

using namespace stand_in;

// A mark in the queue, which the host can wait for or poll.
struct QueuePosition {
    size_t operation = 0;
    bool polled = false;

    void wait() const {
        run_queue(operation);
        require(Needs::healthy_context);
    }

    // The first poll finds the work unfinished and the second finishes it: both paths run, and loops end.
    void poll() {
        if (std::exchange(polled, true)) wait();
        require(operation <= last_finished, "the work is not finished", CUDA_ERROR_NOT_READY);
    }
};

// cuda.h leaves these types for the driver to define.

struct CUevent_st {
    using Clock = std::chrono::steady_clock;

    QueuePosition position;
    bool captured = false;
    std::shared_ptr<Clock::time_point> reached;  // shared with the queue, which can outlive the event
};

struct CUgraph_st {
    Graph operations;
};

struct CUgraphExec_st {
    Graph operations;
};

namespace {

// Handles pass as plain numbers, where a stale or truncated one is an easy mistake.
std::set<const void *> live_handles;

template <class Object> Object *make_handle(Object object) {
    auto handle = new Object(std::move(object));
    live_handles.insert(handle);
    return handle;
}

template <class Object> Object *live(Object *handle) {
    require(live_handles.contains(handle), "the handle is not a live one", CUDA_ERROR_INVALID_HANDLE);
    return handle;
}

template <class Object> void destroy(Object *handle) {
    live_handles.erase(live(handle));
    delete handle;
}

CUstream live_or_default(CUstream stream) { return stream ? live(stream) : nullptr; }

QueuePosition &position_of(CUevent event) {
    refuse_during_strict_capture("waiting for an event");
    require(!event->captured, "the event was last recorded during capture", CUDA_ERROR_CAPTURED_EVENT);
    return event->position;
}

}  // namespace

// Streams

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return call([&] {
        *stream = make_handle(CUstream_st{!(flags & CU_STREAM_NON_BLOCKING)});
    });
}

CUresult cuStreamDestroy(CUstream stream) {
    return call(Needs::context, [&] { destroy(stream); });
}

CUresult cuStreamSynchronize(CUstream stream) {
    return call([&] { synchronize(live_or_default(stream)); });
}

// Events

CUresult cuEventCreate(CUevent *event, unsigned) {
    return call([&] { *event = make_handle(CUevent_st{}); });
}

CUresult cuEventDestroy(CUevent event) {
    return call(Needs::context, [&] { destroy(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return call([&] {
        auto reached = std::make_shared<CUevent_st::Clock::time_point>();
        submit(stream, [=] { *reached = CUevent_st::Clock::now(); });
        *event = {{last_queued}, is_capturing(stream), reached};
    });
}

CUresult cuEventSynchronize(CUevent event) {
    return call([&] { position_of(event).wait(); });
}

CUresult cuEventQuery(CUevent event) {
    return call([&] { position_of(event).poll(); });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return call([&] {
        for (CUevent event : {start, end}) {
            require(bool(event->reached), "the event was never recorded", CUDA_ERROR_INVALID_HANDLE);
            bool finished = position_of(event).operation <= last_finished;
            require(finished, "the event has not been reached", CUDA_ERROR_NOT_READY);
        }
        *milliseconds = std::chrono::duration<float, std::milli>(*end->reached - *start->reached).count();
    });
}

// Graphs

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return call([&] { begin_capture(live_or_default(stream), mode); });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    *graph = nullptr;
    return call([&] { *graph = make_handle(CUgraph_st{end_capture(stream)}); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    return call([&] {
        *executable = make_handle(CUgraphExec_st{live(graph)->operations});
        graph_instantiations++;
    });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    return call([&] {
        live_or_default(stream);
        for (const Operation &operation : live(executable)->operations) submit(stream, operation);
        graph_launches++;
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    return call(Needs::driver, [&] { destroy(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return call(Needs::driver, [&] { destroy(executable); });
}
