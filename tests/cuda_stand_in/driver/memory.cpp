// All allocations lie in one sparse mapping, so finding an address's region takes one table look-up.
#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace stand_in {
namespace {

constexpr size_t GRANULE = 64 << 10, ARENA_BYTES = 16 * DEVICE_BYTES, GRANULES = ARENA_BYTES / GRANULE;
constexpr size_t MAX_POISONED_BYTES = 64 << 20;  // so that a huge allocation costs nothing until it is used
constexpr Time HOST_WRITE_TIME = 1;              // before every launch

char *arena;
Region *owners[GRANULES];
size_t next_granule;

// A region owns an empty margin on each side, where a stray access can't pass for one to its neighbour.
size_t margin_granules(size_t size) { return size / 2 / GRANULE + 1; }
size_t span_granules(size_t size) { return size / GRANULE + 1 + 2 * margin_granules(size); }

void map_arena() {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *mapping = mmap(nullptr, ARENA_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    require(mapping != MAP_FAILED, "the host refused to reserve address space", CUDA_ERROR_OUT_OF_MEMORY);
    madvise(mapping, ARENA_BYTES, MADV_NOHUGEPAGE);
    arena = static_cast<char *>(mapping);
}

// Searches onwards from the last find, so a freed address stays invalid for as long as possible.
size_t find_free_granules(size_t count) {
    for (size_t run = 0, tried = 0; tried < 2 * GRANULES; tried++) {
        if (next_granule == GRANULES) next_granule = run = 0;
        run = owners[next_granule++] ? 0 : run + 1;
        if (run == count) return next_granule - count;
    }
    throw Error{CUDA_ERROR_OUT_OF_MEMORY, "no free range of addresses is long enough"};
}

void split_into_byte_cells(Region &region) {
    Cell *byte_cells = blank_cells(region.capacity);
    for (size_t byte = 0; byte < region.capacity; byte++) byte_cells[byte] = region.cells[byte / 4];
    free(region.cells);
    region.cells = byte_cells;
    region.cell_shift = 0;
}

}  // namespace

Cell *blank_cells(size_t count) {
    auto cells = static_cast<Cell *>(calloc(count, sizeof(Cell)));
    require(cells, "the host has no room to track the device's memory", CUDA_ERROR_OUT_OF_MEMORY);
    return cells;
}

Cell *Region::cells_for(size_t offset, size_t bytes) {
    if ((offset | bytes) % 4 && cell_shift) [[unlikely]] split_into_byte_cells(*this);
    return cells + (offset >> cell_shift);
}

void Region::mark_initialised(const char *address, size_t bytes) {
    if (bytes == size) fully_initialised = true;
    if (fully_initialised) return;
    Cell *first = cells_for(address - begin, bytes);
    std::fill_n(first, bytes >> cell_shift, Cell{.write = {.time = HOST_WRITE_TIME}});
}

char *allocate_global(size_t size, bool poisoned) {
    require(size <= DEVICE_BYTES - allocated_bytes, "the device is full", CUDA_ERROR_OUT_OF_MEMORY);
    if (!arena) map_arena();
    size_t first = find_free_granules(span_granules(size));
    char *begin = arena + (first + margin_granules(size)) * GRANULE;
    auto region = new Region{begin, size, Space::global, "allocation", blank_cells(size / 4 + 1)};
    std::fill_n(owners + first, span_granules(size), region);
    if (poisoned) memset(begin, 0xff, std::min(size, MAX_POISONED_BYTES));  // NaN as a float, -1 as an integer
    live_allocations++;
    allocated_bytes += size;
    return begin;
}

void release(Region &region) {
    size_t first = (region.begin - arena) / GRANULE - margin_granules(region.size);
    std::fill_n(owners + first, span_granules(region.size), nullptr);
    madvise(region.begin, region.size, MADV_DONTNEED);
    live_allocations--;
    allocated_bytes -= region.size;
    free(region.cells);
    delete &region;
}

void release_all_global() {
    for (size_t granule = 0; live_allocations; granule++)
        if (Region *region = owners[granule]) release(*region);
}

Region *region_near(const char *address) {
    size_t offset = uintptr_t(address) - uintptr_t(arena);
    return offset < ARENA_BYTES ? owners[offset / GRANULE] : nullptr;
}

}  // namespace stand_in
