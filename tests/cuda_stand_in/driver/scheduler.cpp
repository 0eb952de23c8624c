// Each CUDA thread is a fiber with its own stack, and runs until it ends or meets a barrier or a shuffle.
#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <span>
#include <utility>

#pragma GCC visibility push(default)
extern "C" {
uint3 threadIdx, blockIdx, blockDim, gridDim;
}
#pragma GCC visibility pop

namespace stand_in {
namespace {

// For the compiler's setjmp, which saves three registers, where swapcontext makes a system call.
using ResumePoint = void *[5];

enum class State { ready, at_barrier, at_shuffle, finished };

struct Thread {
    ResumePoint resume_point;
    char *stack;
    bool has_fiber;
    uint3 index;
    State state;
    const Barrier *barrier;
    unsigned shuffle_mask, source_lane;
    unsigned long offered, received;
};

Thread threads[MAX_THREADS];
ResumePoint scheduler;
Error thread_fault;

std::string to_string(uint3 index) {
    using std::to_string;
    return "(" + to_string(index.x) + ", " + to_string(index.y) + ", " + to_string(index.z) + ")";
}

std::string place() { return " in " + running.launch->name + ", block " + to_string(blockIdx); }

// Fibers

// g++ forbids its longjmp in the function that holds the setjmp.
[[noreturn, gnu::noinline]] void jump_to(ResumePoint point) { __builtin_longjmp(point, 1); }

[[gnu::noipa]] void yield(State state) {
    Thread &self = threads[running.thread];
    self.state = state;
    if (!__builtin_setjmp(self.resume_point)) jump_to(scheduler);
}

// A fiber serves the same thread index in every block of every launch.
void fiber_main() {
    while (true) {
        running.launch->kernel->run(running.launch->arguments.data());
        yield(State::finished);
    }
}

char *map_stack() {
    size_t guard = getpagesize();
    void *mapping = mmap(nullptr, guard + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapping != MAP_FAILED, "the host has no room for a thread's stack", CUDA_ERROR_OUT_OF_MEMORY);
    char *stack = static_cast<char *>(mapping) + guard;
    mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE);
    return stack;
}

[[gnu::noinline]] void start_fiber(Thread &thread) {
    // Stacks whose tops all lay at the same offset in a page would evict each other from the cache.
    size_t stagger = running.thread % 64 * 64;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = thread.stack, .ss_size = STACK_BYTES - stagger};
    makecontext(&context, fiber_main, 0);
    thread.has_fiber = true;
    setcontext(&context);
}

[[gnu::noipa]] void switch_to(Thread &thread) {
    if (__builtin_setjmp(scheduler)) return;
    if (thread.has_fiber) jump_to(thread.resume_point);
    start_fiber(thread);
}

void run_thread(Thread &thread) {
    running.thread = &thread - threads;
    running.stack = thread.stack;
    threadIdx = thread.index;
    switch_to(thread);
    if (thread_fault.code) throw std::exchange(thread_fault, {});
}

// Warps and blocks

// Completes one shuffle that all its lanes have reached, and says whether there was one.
bool complete_shuffle(std::span<Thread> warp) {
    auto lanes_where = [&](auto condition) {
        unsigned lanes = 0;
        for (size_t lane = 0; lane < warp.size(); lane++) lanes |= unsigned(condition(warp[lane])) << lane;
        return lanes;
    };
    bool any_waiting = false;
    for (Thread &candidate : warp) {
        if (candidate.state != State::at_shuffle) continue;
        any_waiting = true;
        unsigned mask = candidate.shuffle_mask;
        unsigned alive = lanes_where([](Thread &lane) { return lane.state != State::finished; });
        unsigned arrived = lanes_where(
            [&](Thread &lane) { return lane.state == State::at_shuffle && lane.shuffle_mask == mask; });
        if (arrived != (mask & alive)) continue;
        for (size_t lane = 0; lane < warp.size(); lane++) {
            if (!(arrived >> lane & 1)) continue;
            unsigned source = warp[lane].source_lane;
            // An absent lane's value is undefined. All ones is NaN, which shows if it is used.
            warp[lane].received = arrived >> source & 1 ? warp[source].offered : ~0ul;
            warp[lane].state = State::ready;
        }
        return true;
    }
    if (!any_waiting) return false;
    throw Error{CUDA_ERROR_LAUNCH_FAILED, "divergent shuffle: its lanes don't match its mask" + place()};
}

void run_warp_to_barrier(std::span<Thread> warp) {
    do {
        for (Thread &thread : warp)
            if (thread.state == State::ready) run_thread(thread);
    } while (complete_shuffle(warp));
}

std::string describe_stop(const Thread &thread) {
    std::string name = "thread " + to_string(thread.index);
    if (thread.state == State::finished) return name + " has returned";
    return name + " waits at " + thread.barrier->file + ":" + std::to_string(thread.barrier->line);
}

// Recent GPUs forgive a thread that returns before a barrier, but neither CUDA nor OpenCL promises to.
void require_same_stop(std::span<Thread> block) {
    const Thread &first = block.front();
    for (const Thread &other : block) {
        if (other.state == first.state && (first.state == State::finished || other.barrier == first.barrier))
            continue;
        std::string stops = describe_stop(first) + ", but " + describe_stop(other);
        throw Error{CUDA_ERROR_LAUNCH_FAILED, "divergent barrier" + place() + ": " + stops};
    }
}

void run_block(std::span<Thread> block) {
    running.block_start = running.now + 1;
    do {
        running.now++;
        for (Thread &thread : block) thread.state = State::ready;
        for (size_t first = 0; first < block.size(); first += WARP_SIZE)
            run_warp_to_barrier(block.subspan(first, std::min<size_t>(WARP_SIZE, block.size() - first)));
        require_same_stop(block);
    } while (block.front().state == State::at_barrier);
}

}  // namespace

void run_kernel(const Launch &launch) {
    running.launch = &launch;
    running.launch_start = running.now + 1;
    gridDim = launch.grid;
    blockDim = launch.block;
    std::span block(threads, blockDim.x * blockDim.y * blockDim.z);
    for (unsigned i = 0; i < block.size(); i++) {
        block[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
        if (!block[i].stack) block[i].stack = map_stack();
    }
    try {
        for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
            for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
                for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block(block);
    } catch (const Error &) {
        for (Thread &thread : block) thread.has_fiber = false;  // they are stranded inside the kernel
        running.launch = nullptr;
        throw;
    }
    running.launch = nullptr;
}

void fault(CUresult code, const std::string &what) {
    thread_fault = {code, what + place() + ", thread " + to_string(threadIdx)};
    jump_to(scheduler);
}

void wait_at(const Barrier &barrier) {
    threads[running.thread].barrier = &barrier;
    yield(State::at_barrier);
}

unsigned long shuffle(unsigned mask, unsigned long value, unsigned source_lane) {
    Thread &self = threads[running.thread];
    self.shuffle_mask = mask;
    self.offered = value;
    self.source_lane = source_lane % WARP_SIZE;
    yield(State::at_shuffle);
    return self.received;
}

}  // namespace stand_in
