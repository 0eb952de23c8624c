// Counts what each warp's request costs a GPU: sectors of global memory, or turns of shared memory's banks.
#pragma once

#include "warp.h"

namespace stand_in {

// While this isn't 0, launches are counted, and each stops after the block in which it has run this many instructions.
inline size_t instructions_to_count;

// A line for each instruction that made requests: their kind, its place in the source, their number, their
// transactions, and the fewest that could have moved the same bytes. Each launch opens with a line for "instructions".
inline std::string traffic_report;

void tally_request(const Warp &warp, const Instruction &instruction, Kind kind, const Lanes &addresses, unsigned bytes);

inline void count_request(const Warp &warp, const Instruction &instruction, Kind kind, const Lanes &addresses,
                          unsigned bytes) {
    if (instructions_to_count && warp.active) tally_request(warp, instruction, kind, addresses, bytes);
}

// Adds the launch to the report. `scale` is its blocks over those that ran.
void report_traffic(const Module &module, size_t instructions, size_t lane_instructions, double scale);

}  // namespace stand_in
