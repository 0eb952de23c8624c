// An instruction's name with its modifiers, such as ld.global.v4.f32, and the code that carries it out.
#pragma once

#include <algorithm>
#include <functional>
#include <string_view>
#include <vector>

#include "../driver/memory.h"

namespace stand_in {

struct Warp;
struct Instruction;

// A register's value in one lane. The bits above those of its type are arbitrary, so readers extend it.
using Word = uint64_t;
using Handler = std::function<void(Warp &, const Instruction &)>;

struct Type {
    std::string name;
    unsigned bits = 0;
    bool is_signed = false;

    static Type named(const std::string &name);  // with 0 bits if it is none
    unsigned bytes() const { return bits / 8; }
    bool is_integer() const { return is_signed || name[0] == 'u' || name == "b" + std::to_string(bits); }
};

// Gives an integer its true value in all 64 bits.
struct Extend {
    unsigned spare_bits;
    bool is_signed;

    Extend(const Type &type) : spare_bits(64 - type.bits), is_signed(type.is_signed) {}
    Word operator()(Word x) const {
        return is_signed ? int64_t(x << spare_bits) >> spare_bits : x << spare_bits >> spare_bits;
    }
};

enum class Flow {
    plain,
    branch,      // its handler says where the active lanes go on
    masked,      // waits for the lanes in its last operand
    whole_warp,  // waits for all 32 lanes
    barrier,     // waits for the block
};

struct Opcode {
    std::string text, name;
    std::vector<std::string> modifiers;
    std::vector<Type> types;
    Flow flow = Flow::plain;
    Handler run;

    bool has(std::string_view modifier) const { return std::count(modifiers.begin(), modifiers.end(), modifier); }
    const Type &type() const { return types.back(); }
};

// Throws for an instruction that the interpreter lacks.
const Opcode &decode(const std::string &text);

// Each family returns no handler for an instruction that isn't its own.
Handler control_handler(Opcode &op), collective_handler(Opcode &op), matrix_handler(Opcode &op);
Handler memory_handler(const Opcode &op), async_copy_handler(const Opcode &op), move_handler(const Opcode &op);
Handler conversion_handler(const Opcode &op), comparison_handler(const Opcode &op);
Handler float_handler(const Opcode &op), carry_handler(const Opcode &op), integer_handler(const Opcode &op);

// Runs the handler in the rounding mode that the opcode names.
Handler with_rounding(const Opcode &op, Handler handler);

}  // namespace stand_in
