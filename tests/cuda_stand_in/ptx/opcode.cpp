#include "opcode.h"

#include <map>
#include <sstream>

namespace stand_in {
namespace {

Handler handler_for(Opcode &op) {
    for (auto family : {control_handler, collective_handler, matrix_handler})
        if (Handler handler = family(op)) return handler;
    if (Handler handler = async_copy_handler(op)) return handler;
    if (op.types.empty()) return nullptr;
    for (auto family : {memory_handler, move_handler, conversion_handler, comparison_handler, float_handler,
                        carry_handler, integer_handler})
        if (Handler handler = family(op)) return handler;
    return nullptr;
}

}  // namespace

Type Type::named(const std::string &name) {
    static const std::map<std::string, unsigned> BITS{
        {"pred", 1}, {"b8", 8},   {"u8", 8},   {"s8", 8},   {"b16", 16},  {"u16", 16},  {"s16", 16},
        {"b32", 32}, {"u32", 32}, {"s32", 32}, {"b64", 64}, {"u64", 64},  {"s64", 64},  {"f32", 32},
        {"f64", 64}, {"f16", 16}, {"bf16", 16}, {"tf32", 32}, {"f16x2", 32}, {"bf16x2", 32},
    };
    auto found = BITS.find(name);
    return found == BITS.end() ? Type{} : Type{name, found->second, name[0] == 's'};
}

const Opcode &decode(const std::string &text) {
    static std::map<std::string, Opcode> known;
    if (auto found = known.find(text); found != known.end()) return found->second;
    Opcode op{text};
    std::istringstream parts(text);
    std::getline(parts, op.name, '.');
    for (std::string part; std::getline(parts, part, '.');) {
        op.modifiers.push_back(part.substr(0, part.find("::cta")));
        if (Type type = Type::named(part); type.bits) op.types.push_back(type);
    }
    op.run = handler_for(op);
    require(bool(op.run), "the stand-in lacks the instruction " + text, CUDA_ERROR_INVALID_PTX);
    return known[text] = op;
}

}  // namespace stand_in
