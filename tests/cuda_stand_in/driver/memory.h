// Device memory: global allocations and shared arrays, each with a record of who last touched its bytes.
#pragma once

#include <cstdint>

#include "error.h"

namespace stand_in {

constexpr size_t DEVICE_BYTES = size_t{4} << 30;

// Goes up at each launch, block and barrier. An access at time 0 never happened.
using Time = uint32_t;

struct Access {
    Time time;
    uint16_t thread;
    bool atomic;
};

struct Cell {
    Access write, read;
};

struct Region {
    char *begin;
    size_t size;
    const SharedName *shared;        // null for global memory
    Cell *cells;
    unsigned cell_shift = 2;         // a cell covers a word, until something touches less than one
    bool fully_initialised = false;  // spares large uploads from touching every cell

    bool holds(const char *address, size_t bytes) const {
        size_t offset = address - begin;
        return offset < size && bytes <= size - offset;
    }
    Cell *cells_for(const char *address, size_t bytes);
    void mark_initialised(const char *address, size_t bytes);
};

char *allocate_global(size_t size);
char *allocate_shared(const SharedName &name, size_t size, size_t alignment);
void release(Region &region);
void release_all_global();

// The region that holds this address, or that it lies a little outside of. Else null.
Region *region_near(const char *address);

inline size_t live_allocations, allocated_bytes;

}  // namespace stand_in
