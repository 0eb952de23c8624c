// Moves between registers, and cvt.
#include <cmath>

#include "warp.h"

namespace stand_in {
namespace {

void pack(Warp &warp, const Instruction &instruction) {
    const auto &operands = instruction.operands;
    unsigned parts = operands.size() - 1, bits = instruction.opcode->type().bits / parts;
    warp.for_each_lane([&](unsigned lane) {
        Word whole = 0;
        for (unsigned i = parts; i > 0; i--) whole = whole << bits | warp[operands[i]][lane] % (Word(1) << bits);
        warp[operands[0]][lane] = whole;
    });
}

void unpack(Warp &warp, const Instruction &instruction) {
    const auto &operands = instruction.operands;
    unsigned parts = operands.size() - 1, bits = instruction.opcode->type().bits / parts;
    warp.for_each_lane([&](unsigned lane) {
        Word whole = warp[operands.back()][lane];
        for (unsigned i = 0; i < parts; i++) warp[operands[i]][lane] = whole >> i * bits;
    });
}

// Rounds a float to the nearest with `dropped` zeros at its end. Ties go to even, or away from zero.
uint32_t shortened(float x, unsigned dropped, bool ties_away = false) {
    uint32_t bits = to_word(x), half = 1u << (dropped - 1);
    if (x == x) bits += ties_away ? half : half - 1 + (bits >> dropped & 1);
    return bits >> dropped << dropped;
}

Handler short_float_handler(const Opcode &op) {
    auto bfloat16 = [](float x) { return shortened(x, 16) >> 16; };
    if (op.text == "cvt.rna.tf32.f32") return lanewise([](float x) { return shortened(x, 13, true); });
    if (op.text == "cvt.rn.tf32.f32") return lanewise([](float x) { return shortened(x, 13); });
    if (op.text == "cvt.rn.bf16.f32") return lanewise(bfloat16);
    if (op.text == "cvt.rn.bf16x2.f32")
        return lanewise([=](float upper, float lower) { return bfloat16(upper) << 16 | bfloat16(lower); });
    if (op.text == "cvt.f32.bf16") return lanewise([](Word x) { return x << 16; });
    return nullptr;
}

template <class To> Handler from_integer(const Type &from) {
    return lanewise([value = Extend(from)](Word x) { return value.is_signed ? To(int64_t(value(x))) : To(value(x)); });
}

// It saturates. A NaN gives 0 if both types have at most 32 bits, and otherwise only the highest bit.
template <class From> Handler to_integer(const Type &to) {
    Word highest = ~Word() >> (64 - to.bits + to.is_signed), lowest = to.is_signed ? ~highest : 0;
    Word for_nan = sizeof(From) == 4 && to.bits < 64 ? 0 : Extend(to)(Word(1) << (to.bits - 1));
    return lanewise([=](From x) -> Word {
        if (x != x) return for_nan;
        double whole = std::nearbyint(x);
        if (whole >= double(highest)) return highest;
        if (whole <= double(int64_t(lowest))) return lowest;
        return whole < 0 ? Word(int64_t(whole)) : Word(whole);
    });
}

template <class To, class From> Handler between_floats(const Opcode &op) {
    bool to_whole = op.has("rni") || op.has("rzi") || op.has("rmi") || op.has("rpi");
    return lanewise([=, saturates = op.has("sat"), flushes = op.has("ftz")](From x) {
        if (flushes && std::fabs(x) < 0x1p-126f) x *= 0;
        To result = to_whole ? std::nearbyint(x) : x;
        return saturates ? (result > 0 ? std::min<To>(result, 1) : 0) : result;
    });
}

template <class From> Handler from_float(const Opcode &op) {
    const Type &to = op.types[0];
    if (to.name == "f32") return between_floats<float, From>(op);
    if (to.name == "f64") return between_floats<double, From>(op);
    return to.is_integer() ? to_integer<From>(to) : nullptr;
}

Handler plain_conversion_handler(const Opcode &op) {
    const Type &to = op.types[0], &from = op.types[1];
    if (from.name == "f32") return from_float<float>(op);
    if (from.name == "f64") return from_float<double>(op);
    if (!from.is_integer() || op.has("sat")) return nullptr;
    if (to.name == "f32") return from_integer<float>(from);
    if (to.name == "f64") return from_integer<double>(from);
    if (!to.is_integer()) return nullptr;
    return lanewise([read = Extend(from), written = Extend(to)](Word x) { return written(read(x)); });
}

}  // namespace

Handler move_handler(const Opcode &op) {
    if (op.name == "mov" || op.name == "cvta") return lanewise([](Word x) { return x; });
    if (op.name == "selp") return lanewise([](Word a, Word b, Word holds) { return holds & 1 ? a : b; });
    if (op.name == "pack") return pack;
    if (op.name == "unpack") return unpack;
    return nullptr;
}

Handler conversion_handler(const Opcode &op) {
    if (op.name != "cvt" || op.types.size() != 2) return nullptr;
    if (Handler handler = short_float_handler(op)) return handler;
    return with_rounding(op, plain_conversion_handler(op));
}

}  // namespace stand_in
