// Sums and products that pass a carry on, of which NVIDIA's library builds integers of 128 bits.
#include "warp.h"

namespace stand_in {

Handler carry_handler(const Opcode &op) {
    using Wide = unsigned __int128;
    bool takes_carry = op.name == "addc" || op.name == "subc" || op.name == "madc", gives_carry = op.has("cc");
    if (!(takes_carry || gives_carry) || op.type().is_signed) return nullptr;
    bool subtracts = op.name.starts_with("sub"), multiplies = op.name.starts_with("mad");
    unsigned bits = op.type().bits, shift = op.has("hi") ? bits : 0;
    return [=, value = Extend(op.type())](Warp &warp, const Instruction &instruction) {
        const auto &operands = instruction.operands;
        warp.for_each_lane([&](unsigned lane) {
            Wide first = value(warp[operands[1]][lane]), last = value(warp[operands.back()][lane]);
            if (multiplies) first = value(first * value(warp[operands[2]][lane]) >> shift);
            last += takes_carry && warp.carries[lane];
            Wide result = subtracts ? first - last : first + last;
            warp[operands[0]][lane] = result;
            if (gives_carry) warp.carries[lane] = result >> bits & 1;
        });
    };
}

}  // namespace stand_in
