// CUDA's rules for one lane's access to memory. Breaking one ends the launch.
//
// A launch orders all accesses, a barrier those of its block, and __syncwarp those of its warp. Nothing orders two
// blocks, and neither a shuffle nor running in step orders a warp.
#pragma once

#include "warp.h"

namespace stand_in {

struct Times {
    Time now = 1, launch_start, block_start, last_barrier;
};
inline Times times;

// Off while only some of each launch's blocks run, which leaves holes in what the next one reads.
inline bool checking = true;

namespace checker {

// An access names its thread, or one of these after several have made it.
constexpr uint16_t SEVERAL_OF_WARP_0 = MAX_THREADS, SEVERAL_WARPS = 2 * MAX_THREADS;

struct Place {
    Region *region;
    size_t offset;
};

[[gnu::always_inline]] inline Place locate(Module &module, Word address) {
    if (Region *region = region_near(reinterpret_cast<char *>(address))) return {region, address - Word(region->begin)};
    size_t slot = (address - FIRST_SLOT) / SLOT_BYTES;
    if (slot >= module.variables.size()) return {};
    Variable &variable = *module.variables[slot];
    return {&variable.region, address - variable.address};
}

[[noreturn, gnu::cold]] inline void report(const char *problem, Place place, size_t bytes,
                                           CUresult code = CUDA_ERROR_ILLEGAL_ADDRESS) {
    std::string where = "an address outside device memory";
    if (place.region)
        where = "offset " + std::to_string(ptrdiff_t(place.offset)) + " of the " + std::to_string(place.region->size) +
                "-byte " + place.region->name;
    throw Error{code, problem + (": " + std::to_string(bytes)) + " bytes at " + where};
}

inline bool is_of_warp(Access access, const Warp &warp) {
    return access.thread - warp.first_thread < WARP_SIZE || access.thread == SEVERAL_OF_WARP_0 + warp.first_thread;
}

// Whether nothing orders an earlier access before the lane's.
[[gnu::always_inline]] inline bool is_concurrent(Access earlier, const Region &region, const Warp &warp) {
    if (earlier.time < times.last_barrier)
        return region.space == Space::global && earlier.time >= times.launch_start && earlier.time < times.block_start;
    if (earlier.thread == warp.first_thread + warp.lane) return false;
    return earlier.time >= warp.synchronised_at || !is_of_warp(earlier, warp);
}

// A concurrent access is kept in mind, since it would also race with whatever this lane does next.
[[gnu::always_inline]] inline void record(Access &last, Kind kind, const Region &region, const Warp &warp) {
    if (!is_concurrent(last, region, warp))
        last = {times.now, uint16_t(warp.first_thread + warp.lane), kind};
    else
        last.thread = is_of_warp(last, warp) ? SEVERAL_OF_WARP_0 + warp.first_thread : SEVERAL_WARPS;
}

inline bool is_initialised(const Cell &cell, const Region &region) {
    if (region.space == Space::shared) return cell.write.time >= times.block_start;
    return region.fully_initialised || cell.write.time != 0;
}

constexpr bool only_reads(Kind kind) { return kind == Kind::read || kind == Kind::cached_read; }

// What is wrong with this access to the cell, or null.
template <Kind kind>
[[gnu::always_inline]] inline const char *problem_with(const Cell &cell, const Region &region, const Warp &warp) {
    if (kind == Kind::copy_end) return nullptr;
    if (cell.write.kind == Kind::copy_start && cell.write.time >= times.block_start)
        return "data race with a cp.async that nothing has waited for";
    if (is_concurrent(cell.write, region, warp) && !(kind == Kind::atomic && cell.write.kind == Kind::atomic))
        return cell.write.time >= times.block_start ? "data race with another thread's write"
                                                    : "data race with another block's write";
    if (!only_reads(kind) && is_concurrent(cell.read, region, warp))
        return cell.read.time >= times.block_start ? "data race with another thread's read"
                                                   : "data race with another block's read";
    if (kind == Kind::cached_read && cell.write.time >= times.launch_start)
        return "read through the read-only cache of what this launch has written";
    if ((only_reads(kind) || kind == Kind::atomic) && !is_initialised(cell, region))
        return "read of uninitialised memory";
    return nullptr;
}

}  // namespace checker

inline void require_aligned(const Warp &warp, Word address, size_t alignment) {
    using namespace checker;
    if (address & (alignment - 1))
        report("misaligned address", locate(*warp.module, address), alignment, CUDA_ERROR_MISALIGNED_ADDRESS);
}

// Where the bytes of the lane at hand lie in the host's memory.
template <Kind kind>
[[gnu::always_inline]] inline char *access(const Warp &warp, Word address, size_t bytes, size_t alignment) {
    using namespace checker;
    Place place = locate(*warp.module, address);
    auto [region, offset] = place;
    if (!region || offset >= region->size || bytes > region->size - offset)
        report(only_reads(kind) ? "out-of-bounds read" : "out-of-bounds write", place, bytes);
    require_aligned(warp, address, alignment);
    if (region->space == Space::local) return region->begin + (warp.first_thread + warp.lane) * region->size + offset;
    if (region->space == Space::parameter || !checking) return region->begin + offset;
    Cell *cell = region->cells_for(offset, bytes);
    for (Cell *end = cell + (bytes >> region->cell_shift); cell != end; cell++) {
        if (const char *problem = problem_with<kind>(*cell, *region, warp)) report(problem, place, bytes);
        record(only_reads(kind) ? cell->read : cell->write, kind, *region, warp);
    }
    return region->begin + offset;
}

// Each lane's base plus the offset that follows it among the operands. Shared addresses have 32 bits.
inline Lanes addresses_at(Warp &warp, const Operand *base, bool is_shared) {
    Lanes addresses = warp[base[0]];
    Word offset = warp[base[1]][0], kept = is_shared ? UINT32_MAX : UINT64_MAX;
    for (Word &address : addresses) address = (address + offset) & kept;
    return addresses;
}

}  // namespace stand_in
