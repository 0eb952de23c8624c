// Counts bank conflicts in shared memory. A warp's n-th accesses from one place in the code are one instruction.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "scheduler.h"

namespace stand_in {

inline bool counting_banks;
inline size_t worst_bank_conflict;  // the most words that one instruction has needed of one bank

inline void note_banks(const void *place, const void *address, size_t bytes) {
    static Time interval;
    static std::map<std::pair<const void *, unsigned>, int> visits;
    static std::map<std::tuple<const void *, int, unsigned, size_t>, std::set<size_t>> words;
    const Region *region = region_near(static_cast<const char *>(address));
    if (!running.launch || !region || !region->shared) return;
    if (interval != running.now) interval = running.now, visits.clear(), words.clear();
    // 128 bytes are served at a time, so wider accesses go in halves or quarters of a warp.
    unsigned lanes = 128 / std::max<size_t>(bytes, 4);
    size_t word = size_t(address) / 4;
    auto &in_bank = words[{place, visits[{place, running.thread}]++, running.thread / lanes, word % 32}];
    in_bank.insert(word);
    worst_bank_conflict = std::max(worst_bank_conflict, in_bank.size());
}

}  // namespace stand_in
