// What a kernel compiled for the host and the stand-in driver know of each other.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

namespace stand_in {

using size_t = decltype(sizeof 0);

struct Kernel {
    void (*run)(const char *packed_arguments);
    size_t argument_bytes;
    unsigned max_threads;
    bool checked;
    const char *module_begin, *module_end;  // its constant tables lie between these
};

// One __syncthreads() in the source. Its address tells it from the others.
struct Barrier {
    const char *file;
    int line;
};

struct SharedName {
    const char *function, *array;
};

#pragma GCC visibility push(default)
void *declare_shared(const SharedName &name, size_t size, size_t alignment);
void wait_at(const Barrier &barrier);
unsigned long shuffle(unsigned mask, unsigned long value, unsigned source_lane);
void check_atomic(void *address, size_t size);
#pragma GCC visibility pop

}  // namespace stand_in
