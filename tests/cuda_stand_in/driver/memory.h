// Device memory: allocations and variables, each with a record of who last touched its bytes.
#pragma once

#include <cstdint>

#include "error.h"

namespace stand_in {

constexpr size_t DEVICE_BYTES = size_t{4} << 30;

enum class Space { global, shared, local, parameter };

// A cached read is ld.global.nc. A copy is cp.async, which holds its destination from its start to its end.
enum class Kind : uint8_t { write, read, cached_read, atomic, copy_start, copy_end };

// Goes up at each launch, block, barrier and __syncwarp. An access at time 0 never happened.
using Time = uint32_t;

struct Access {
    Time time;
    uint16_t thread;
    Kind kind;
};

struct Cell {
    Access write, read;
};

struct Region {
    char *begin;
    size_t size;
    Space space;
    std::string name;
    Cell *cells;
    size_t capacity = size;          // the size of dynamic shared memory changes with each launch
    unsigned cell_shift = 2;         // a cell covers a word, until something touches less than one
    bool fully_initialised = false;  // spares large uploads from touching every cell

    bool holds(const char *address, size_t bytes) const {
        size_t offset = address - begin;
        return offset < size && bytes <= size - offset;
    }
    Cell *cells_for(size_t offset, size_t bytes);
    void mark_initialised(const char *address, size_t bytes);
};

Cell *blank_cells(size_t count);
char *allocate_global(size_t size, bool poisoned);
void release(Region &region);
void release_all_global();

// The region that holds this address, or that it lies a little outside of. Else null.
Region *region_near(const char *address);

inline size_t live_allocations, allocated_bytes;

}  // namespace stand_in
