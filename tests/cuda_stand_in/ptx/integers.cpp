// Arithmetic on integers, and logic on bits and predicates. All of it is done in 64 bits.
#include "warp.h"

namespace stand_in {
namespace {

using Wide = __int128;

Word low_bits(unsigned count) { return count >= 64 ? ~Word() : (Word(1) << count) - 1; }

Handler product_handler(const Opcode &op) {
    Extend value(op.type());
    unsigned shift = op.has("hi") ? op.type().bits : 0;
    auto narrow = [=](Word a, Word b) { return value(a) * value(b) >> shift; };
    auto upper = [=](Word a, Word b) -> Word {
        return value.is_signed ? Wide(int64_t(a)) * int64_t(b) >> 64 : (unsigned __int128)a * b >> 64;
    };
    if (op.name == "mul") return shift == 64 ? lanewise(upper) : lanewise(narrow);
    if (shift == 64) return lanewise([=](Word a, Word b, Word c) { return upper(a, b) + c; });
    return lanewise([=](Word a, Word b, Word c) { return narrow(a, b) + c; });
}

// A GPU would go on with a meaningless quotient.
Handler quotient_handler(const Opcode &op) {
    return lanewise([value = Extend(op.type()), remainder = op.name == "rem"](Word a, Word b) -> Word {
        a = value(a), b = value(b);
        if (!b) throw Error{CUDA_ERROR_LAUNCH_FAILED, "integer division by zero"};
        if (!value.is_signed) return remainder ? a % b : a / b;
        if (int64_t(b) == -1) return remainder ? 0 : -a;
        return remainder ? int64_t(a) % int64_t(b) : int64_t(a) / int64_t(b);
    });
}

// dp4a and dp2a: c plus the products of a's four bytes or two halves with bytes of b.
Handler dot_product_handler(const Opcode &op) {
    unsigned terms = op.name == "dp4a" ? 4 : 2, first = op.has("hi") ? 2 : 0;
    Extend left(Type{"", 32 / terms, op.types[0].is_signed}), right(Type{"", 8, op.types[1].is_signed});
    return lanewise([=](Word a, Word b, Word c) {
        for (unsigned i = 0; i < terms; i++) c += left(a >> i * 32 / terms) * right(b >> (first + i) * 8);
        return c;
    });
}

Handler arithmetic_handler(const Opcode &op) {
    Extend value(op.type());
    auto less = [=](Word a, Word b) {
        return value.is_signed ? int64_t(value(a)) < int64_t(value(b)) : value(a) < value(b);
    };
    if (op.has("sat") || op.has("cc") || op.has("relu")) return nullptr;
    if (op.name == "add") return lanewise([](Word a, Word b) { return a + b; });
    if (op.name == "sub") return lanewise([](Word a, Word b) { return a - b; });
    if (op.name == "neg") return lanewise([](Word a) { return -a; });
    if (op.name == "abs") return lanewise([=](Word a) { return less(a, 0) ? -a : a; });
    if (op.name == "min") return lanewise([=](Word a, Word b) { return less(a, b) ? a : b; });
    if (op.name == "max") return lanewise([=](Word a, Word b) { return less(a, b) ? b : a; });
    if (op.name == "mul" || op.name == "mad") return product_handler(op);
    if (op.name == "div" || op.name == "rem") return quotient_handler(op);
    if (op.name == "dp4a" || op.name == "dp2a") return dot_product_handler(op);
    return nullptr;
}

Handler shift_handler(const Opcode &op) {
    Extend value(op.type());
    if (op.name == "shl") return lanewise([](Word a, uint32_t by) { return by < 64 ? a << by : 0; });
    if (op.name == "shr" && value.is_signed)
        return lanewise([=](Word a, uint32_t by) { return int64_t(value(a)) >> std::min(by, 63u); });
    if (op.name == "shr") return lanewise([=](Word a, uint32_t by) { return by < 64 ? value(a) >> by : 0; });
    if (op.name != "shf") return nullptr;
    return lanewise([left = op.has("l"), wraps = op.has("wrap")](uint32_t low, Word high, uint32_t by) {
        by = wraps ? by % 32 : std::min(by, 32u);
        return (high << 32 | low) >> (left ? 32 - by : by);
    });
}

// Each nibble of `choices` picks a byte of the two words, or with its top bit that byte's sign.
Word permute_bytes(uint32_t low, Word high, Word choices) {
    Word result = 0;
    for (unsigned i = 0; i < 4; i++, choices >>= 4) {
        int8_t byte = (high << 32 | low) >> choices % 8 * 8;
        result |= Word(uint8_t(choices & 8 ? byte >> 7 : byte)) << i * 8;
    }
    return result;
}

Handler bit_field_handler(const Opcode &op) {
    Extend value(op.type());
    unsigned bits = op.type().bits;
    if (op.name == "popc") return lanewise([=](Word a) { return std::popcount(value(a)); });
    if (op.name == "clz") return lanewise([=](Word a) { return bits - std::bit_width(value(a)); });
    if (op.name == "bfind" && !value.is_signed)
        return lanewise([=, as_shift = op.has("shiftamt")](Word a) -> Word {
            unsigned width = std::bit_width(value(a));
            return width && as_shift ? bits - width : width - 1;
        });
    if (op.name == "brev")
        return lanewise([=](Word a) {
            Word reversed = 0;
            for (unsigned i = 0; i < bits; i++) reversed = reversed << 1 | (a >> i & 1);
            return reversed;
        });
    if (op.name == "bfe")
        return lanewise([=](Word a, uint8_t start, uint8_t length) -> Word {
            Wide extended = value.is_signed ? Wide(int64_t(value(a))) : Wide(value(a));
            Word field = Word(extended >> std::min<unsigned>(start, 64)) & low_bits(length);
            bool is_negative = value.is_signed && length && field >> (std::min<unsigned>(length, 64) - 1);
            return is_negative ? field | ~low_bits(length) : field;
        });
    if (op.name == "bfi")
        return lanewise([](Word field, Word base, uint8_t start, uint8_t length) {
            return start < 64 ? base ^ ((base ^ field << start) & low_bits(length) << start) : base;
        });
    if (op.text == "prmt.b32") return lanewise([](Word a, Word b, Word c) { return permute_bytes(a, b, c); });
    return nullptr;
}

Handler logic_handler(const Opcode &op) {
    if (op.name == "and") return lanewise([](Word a, Word b) { return a & b; });
    if (op.name == "or") return lanewise([](Word a, Word b) { return a | b; });
    if (op.name == "xor") return lanewise([](Word a, Word b) { return a ^ b; });
    if (op.name == "not") return lanewise([](Word a) { return ~a; });
    if (op.text != "lop3.b32") return nullptr;
    return lanewise([](Word a, Word b, Word c, Word table) {
        Word result = 0;
        for (unsigned row = 0; row < 8; row++)
            if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
        return result;
    });
}

}  // namespace

Handler integer_handler(const Opcode &op) {
    if (!op.type().is_integer() && op.type().name != "pred") return nullptr;
    for (auto family : {arithmetic_handler, shift_handler, bit_field_handler, logic_handler})
        if (Handler handler = family(op)) return handler;
    return nullptr;
}

}  // namespace stand_in
