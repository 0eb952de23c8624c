#include "traffic.h"

#include <cmath>
#include <set>

#include "checker.h"

namespace stand_in {
namespace {

constexpr unsigned SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4;

struct Tally {
    size_t requests, transactions, fewest;
};

std::map<std::pair<const Instruction *, std::string_view>, Tally> tallies;
std::map<const Instruction *, std::set<int>> neighbours;

// The distinct pieces of `unit` bytes that these lanes touch, by number.
std::vector<Word> pieces(const Lanes &addresses, Mask lanes, unsigned bytes, unsigned unit) {
    std::vector<Word> found;
    found.reserve(WARP_SIZE);
    for (unsigned lane = 0; lane < WARP_SIZE; lane++)
        for (unsigned offset = 0; lanes >> lane & 1 && offset < bytes; offset += unit)
            found.push_back((addresses[lane] + offset) / unit);
    std::sort(found.begin(), found.end());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
}

Tally sectors(const Lanes &addresses, Mask lanes, unsigned bytes) {
    size_t moved = pieces(addresses, lanes, bytes, bytes).size() * bytes;
    return {1, pieces(addresses, lanes, bytes, SECTOR_BYTES).size(), (moved + SECTOR_BYTES - 1) / SECTOR_BYTES};
}

bool agree_in_pairs(const Lanes &addresses, Mask lanes, unsigned distance) {
    for (unsigned lane = 0; lane < WARP_SIZE; lane++)
        if (unsigned other = lane ^ distance; lanes >> lane & lanes >> other & 1 && addresses[lane] != addresses[other])
            return false;
    return true;
}

// The banks serve 128 bytes at a time, so wider accesses go in halves or quarters of a warp. Twice as many lanes go
// together if they read the same in pairs. Each such part takes a turn for every word that it needs of one bank.
Tally bank_turns(const Lanes &addresses, Mask lanes, unsigned bytes, Kind kind) {
    unsigned together = BANKS * BANK_BYTES / std::max(bytes, BANK_BYTES);
    if (together < WARP_SIZE && kind == Kind::read)
        if (agree_in_pairs(addresses, lanes, 1) || agree_in_pairs(addresses, lanes, 2)) together *= 2;
    Tally tally{1};
    for (unsigned first = 0; first < WARP_SIZE; first += together) {
        Mask part = lanes & ALL_LANES >> (WARP_SIZE - together) << first;
        size_t words_in_bank[BANKS] = {};
        for (Word word : pieces(addresses, part, bytes, BANK_BYTES)) words_in_bank[word % BANKS]++;
        tally.transactions += *std::max_element(words_in_bank, words_in_bank + BANKS);
        tally.fewest += part != 0;
    }
    return tally;
}

// The offsets from this load's or store's own at which others like it, with no branch between, use the same base.
std::set<int> neighbours_of(const Module &module, const Instruction &access) {
    size_t base = access.opcode->name == "st" ? 0 : access.operands.size() - 2;
    auto offset = [&](const Instruction &of) { return int(module.constants[of.operands[base + 1].index][0]); };
    std::set<int> offsets;
    for (int step : {-1, 1})
        for (auto other = &access; other >= module.code.data() && other->opcode->flow != Flow::branch &&
                                   other->opcode->flow != Flow::barrier; other += step)
            if (other->opcode == access.opcode && other->operands[base] == access.operands[base] &&
                other->guard == access.guard)
                offsets.insert(offset(*other) - offset(access));
    return offsets;
}

// ptxas merges neighbouring accesses to shared memory into aligned vectors. This gives the bytes of the vector that
// the access begins, or 0 if it lies further on in one.
unsigned merged_bytes(const Warp &warp, const Instruction &access, const Lanes &addresses, unsigned bytes) {
    if (access.opcode->name != "ld" && access.opcode->name != "st") return bytes;
    auto [entry, is_new] = neighbours.try_emplace(&access);
    if (is_new) entry->second = neighbours_of(*warp.module, access);
    for (unsigned vector = 16; vector > bytes && bytes >= BANK_BYTES; vector /= 2) {
        int within = addresses[std::countr_zero(warp.active)] % vector;
        bool merges = true;
        for (unsigned lane = 0; lane < WARP_SIZE; lane++)
            if (warp.active >> lane & 1) merges &= int(addresses[lane] % vector) == within;
        for (unsigned offset = 0; offset < vector; offset += bytes) merges &= entry->second.contains(offset - within);
        if (merges) return within ? 0 : vector;
    }
    return bytes;
}

}  // namespace

void tally_request(const Warp &warp, const Instruction &instruction, Kind kind, const Lanes &addresses, unsigned bytes) {
    auto add = [&](std::string_view name, Tally cost) {
        Tally &total = tallies[{&instruction, name}];
        total = {total.requests + 1, total.transactions + cost.transactions, total.fewest + cost.fewest};
    };
    Space space = checker::locate(*warp.module, addresses[std::countr_zero(warp.active)]).region->space;
    if (space == Space::shared)
        if (unsigned merged = merged_bytes(warp, instruction, addresses, bytes))
            add("shared", bank_turns(addresses, warp.active, merged, kind));
    if (space == Space::global && !instruction.opcode->has("const"))
        add(kind == Kind::read ? "load" : "store", sectors(addresses, warp.active, bytes));
}

// The instructions count as requests of all 32 lanes, of which only the active ones were needed.
void report_traffic(const Module &module, size_t instructions, size_t lane_instructions, double scale) {
    auto add_line = [&](std::string_view kind, const std::string &place, Tally tally) {
        traffic_report += std::string(kind) + "\t" + place;
        for (size_t count : {tally.requests, tally.transactions, tally.fewest})
            traffic_report += "\t" + std::to_string(std::llround(count * scale));
        traffic_report += "\n";
    };
    neighbours.clear();
    add_line("instructions", "", {instructions, instructions * WARP_SIZE, lane_instructions});
    for (auto &[key, tally] : std::exchange(tallies, {})) add_line(key.second, module.place_of(*key.first), tally);
}

}  // namespace stand_in
