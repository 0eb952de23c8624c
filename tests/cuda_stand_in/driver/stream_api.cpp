// Entry points for streams, events and graphs.
#include <algorithm>
#include <chrono>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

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
    std::shared_ptr<Clock::time_point> reached;  // shared with the queue, which can outlive the event
};

struct CUgraphNode_st {
    Operation operation;
    size_t number, dependencies;
    std::vector<CUgraphNode> followers;
};

struct CUgraph_st {
    std::list<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
    std::vector<Operation> operations;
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

// Of the nodes that are ready, the last one added goes first. So a missing dependency changes the results.
std::vector<Operation> in_a_hostile_order(CUgraph graph) {
    std::map<CUgraphNode, size_t> met;
    std::vector<CUgraphNode> ready;
    std::vector<Operation> operations;
    for (CUgraphNode_st &node : graph->nodes)
        if (!node.dependencies) ready.push_back(&node);
    while (!ready.empty()) {
        auto latest = std::ranges::max_element(ready, {}, &CUgraphNode_st::number);
        CUgraphNode node = *latest;
        ready.erase(latest);
        operations.push_back(node->operation);
        for (CUgraphNode follower : node->followers)
            if (++met[follower] == follower->dependencies) ready.push_back(follower);
    }
    return operations;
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
    return call([&] { live_or_default(stream), synchronize(); });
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
        *event = {{last_queued}, reached};
    });
}

CUresult cuEventSynchronize(CUevent event) {
    return call([&] { event->position.wait(); });
}

CUresult cuEventQuery(CUevent event) {
    return call([&] { event->position.poll(); });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return call([&] {
        for (CUevent event : {start, end}) {
            require(bool(event->reached), "the event was never recorded", CUDA_ERROR_INVALID_HANDLE);
            bool finished = event->position.operation <= last_finished;
            require(finished, "the event has not been reached", CUDA_ERROR_NOT_READY);
        }
        *milliseconds = std::chrono::duration<float, std::milli>(*end->reached - *start->reached).count();
    });
}

// Graphs

CUresult cuGraphCreate(CUgraph *graph, unsigned) {
    return call([&] { *graph = make_handle(CUgraph_st{}); });
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *given) {
    return call([&] {
        require(std::set(dependencies, dependencies + count).size() == count, "a dependency is given twice");
        auto &nodes = live(graph)->nodes;
        *node = &nodes.emplace_back(kernel_operation(*given), nodes.size(), count);
        for (size_t i = 0; i < count; i++) dependencies[i]->followers.push_back(*node);
    });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    return call([&] {
        *executable = make_handle(CUgraphExec_st{in_a_hostile_order(live(graph))});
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
