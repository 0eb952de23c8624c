// What the lanes of a warp do together: shuffles, votes and __syncwarp.
#include "checker.h"

namespace stand_in {
namespace {

enum class Shuffle { up, down, butterfly, indexed };

// The lane to read from, unless that lies outside the segment that `limits` describes.
std::optional<unsigned> source_lane(Shuffle mode, int lane, int step, Word limits) {
    int segment = limits >> 8 & 31, first = lane & segment, bound = first | (limits & 31 & ~segment);
    int source = mode == Shuffle::up          ? lane - step
                 : mode == Shuffle::down      ? lane + step
                 : mode == Shuffle::butterfly ? lane ^ step
                                              : first | (step & ~segment);
    if (mode == Shuffle::up ? source < bound : source > bound) return std::nullopt;
    return source;
}

// Its operands are the result, perhaps whether the source was in range, the value, the step, the limits and the mask.
void shuffle(Warp &warp, const Instruction &instruction, Shuffle mode) {
    const auto &operands = instruction.operands;
    const Operand *inputs = &operands.back() - 3;
    const Lanes offered = warp[inputs[0]];
    warp.for_each_lane([&](unsigned lane) {
        Mask members = warp[inputs[3]][lane] & warp.active;
        auto found = source_lane(mode, lane, warp[inputs[1]][lane] % WARP_SIZE, warp[inputs[2]][lane]);
        unsigned source = found.value_or(lane);
        // An absent lane's value is undefined. All ones is NaN, which shows if it is used.
        warp[operands[0]][lane] = members >> source & 1 ? offered[source] : ~Word();
        if (operands.size() == 6) warp[operands[1]][lane] = found.has_value();
    });
}

void vote(Warp &warp, const Instruction &instruction) {
    const Opcode &op = *instruction.opcode;
    bool ballot = op.has("ballot"), all = op.has("all");
    Mask ayes = warp.lanes_where(instruction.operands[1]);
    warp.for_each_lane([&](unsigned lane) {
        Mask members = warp[instruction.operands[2]][lane] & warp.active, own = ayes & members;
        warp[instruction.operands[0]][lane] = ballot ? own : all ? own == members : own != 0;
    });
}

void synchronise_warp(Warp &warp, const Instruction &) { warp.synchronised_at = ++times.now; }

Handler masked_handler(const Opcode &op) {
    if (op.text == "bar.warp.sync") return synchronise_warp;
    if (op.name == "vote" && op.has("sync") && !op.has("uni")) return vote;
    if (op.name != "shfl" || !op.has("sync")) return nullptr;
    Shuffle mode = op.has("up")     ? Shuffle::up
                   : op.has("down") ? Shuffle::down
                   : op.has("bfly") ? Shuffle::butterfly
                                    : Shuffle::indexed;
    return [mode](Warp &warp, const Instruction &instruction) { shuffle(warp, instruction, mode); };
}

}  // namespace

Handler collective_handler(Opcode &op) {
    Handler handler = masked_handler(op);
    if (!handler) return nullptr;
    op.flow = Flow::masked;
    return [handler](Warp &warp, const Instruction &instruction) {
        warp.for_each_lane([&](unsigned lane) {
            if (!(warp[instruction.operands.back()][lane] >> lane & 1))
                throw Error{CUDA_ERROR_LAUNCH_FAILED, "a lane is missing from its own mask"};
        });
        handler(warp, instruction);
    };
}

}  // namespace stand_in
