// Branches, calls and barriers. The scheduler does the waiting.
#include "warp.h"

namespace stand_in {
namespace {

void branch(Warp &warp, const Instruction &instruction) { warp.send(warp.active, warp[instruction.operands[0]][0]); }

void branch_by_table(Warp &warp, const Instruction &instruction) {
    const auto &operands = instruction.operands;
    warp.for_each_lane([&](unsigned lane) {
        size_t entry = uint32_t(warp[operands[0]][lane]);
        require(1 + entry < operands.size(), "a jump past the end of its table", CUDA_ERROR_LAUNCH_FAILED);
        warp.send(1u << lane, warp[operands[1 + entry]][0]);
    });
}

void call_function(Warp &warp, const Instruction &instruction) {
    Word next = &instruction - warp.module->code.data() + 1;
    warp.for_each_lane([&](unsigned lane) { warp[instruction.operands[0]][lane] = next; });
    warp.send(warp.active, warp[instruction.operands[1]][0]);
}

void return_to_caller(Warp &warp, const Instruction &instruction) {
    warp.for_each_lane([&](unsigned lane) { warp.send(1u << lane, warp[instruction.operands[0]][lane]); });
}

void end_threads(Warp &warp, const Instruction &) { warp.alive &= ~warp.active; }

void trap(Warp &, const Instruction &) { throw Error{CUDA_ERROR_LAUNCH_FAILED, "a trap"}; }

void pass_barrier(Warp &, const Instruction &instruction) {
    require(instruction.operands.size() == 1, "the stand-in lacks barriers for part of a block", CUDA_ERROR_INVALID_PTX);
}

}  // namespace

Handler control_handler(Opcode &op) {
    static const std::map<std::string, Handler> BRANCHES{
        {"bra", branch},           {"brx", branch_by_table}, {"call", call_function},
        {"ret", return_to_caller}, {"exit", end_threads},    {"trap", trap},
    };
    if (BRANCHES.contains(op.name)) {
        op.flow = Flow::branch;
        return BRANCHES.at(op.name);
    }
    if ((op.name == "bar" || op.name == "barrier") && op.has("sync") && !op.has("warp")) {
        op.flow = Flow::barrier;
        return pass_barrier;
    }
    // Memory here is always coherent, and a fence excuses no race.
    if (op.name == "membar" || op.name == "fence" || op.name == "prefetch") return [](Warp &, const Instruction &) {};
    return nullptr;
}

}  // namespace stand_in
