// cp.async. A copy lands as late as it may, at the wait for its group. Until then its destination is out of reach.
#include "checker.h"
#include "traffic.h"

namespace stand_in {
namespace {

// Its operands are two addresses, the size, and perhaps how many bytes to read. The others become zeros.
void start_copy(Warp &warp, const Instruction &instruction) {
    const auto &operands = instruction.operands;
    Lanes destinations = addresses_at(warp, &operands[0], true), sources = addresses_at(warp, &operands[2], false);
    unsigned bytes = warp[operands[4]][0];
    const Lanes &read_bytes = warp[operands.back()];
    Mask reading = 0;
    warp.for_each_lane([&](unsigned lane) {
        AsyncCopy copy{destinations[lane], bytes, warp.committed_groups[lane]};
        if (uint32_t count = read_bytes[lane]) {
            if (count > bytes) throw Error{CUDA_ERROR_LAUNCH_FAILED, "cp.async reads more than it writes"};
            memcpy(copy.values, access<Kind::read>(warp, sources[lane], count, bytes), count);
            reading |= 1u << lane;
        }
        access<Kind::copy_start>(warp, copy.destination, bytes, bytes);
        warp.copies[lane].push_back(copy);
    });
    count_request(warp, instruction, Kind::write, destinations, bytes);
    warp.active = reading;
    count_request(warp, instruction, Kind::read, sources, bytes);
}

void commit_group(Warp &warp, const Instruction &) {
    warp.for_each_lane([&](unsigned lane) { warp.committed_groups[lane]++; });
}

// Lands all but each lane's newest committed groups.
void wait_for_groups(Warp &warp, unsigned left_pending) {
    warp.for_each_lane([&](unsigned lane) {
        auto &copies = warp.copies[lane];
        auto copy = copies.begin();
        for (; copy != copies.end() && copy->group + left_pending < warp.committed_groups[lane]; copy++)
            memcpy(access<Kind::copy_end>(warp, copy->destination, copy->bytes, copy->bytes), copy->values, copy->bytes);
        copies.erase(copies.begin(), copy);
    });
}

}  // namespace

Handler async_copy_handler(const Opcode &op) {
    if (op.name != "cp" || !op.has("async") || op.has("L2::cache_hint")) return nullptr;
    if (op.has("ca") || op.has("cg")) return start_copy;
    if (op.text == "cp.async.commit_group") return commit_group;
    if (op.text == "cp.async.wait_group")
        return [](Warp &warp, const Instruction &wait) { wait_for_groups(warp, warp[wait.operands[0]][0]); };
    if (op.text != "cp.async.wait_all") return nullptr;
    return [](Warp &warp, const Instruction &instruction) {
        commit_group(warp, instruction);
        wait_for_groups(warp, 0);
    };
}

}  // namespace stand_in
