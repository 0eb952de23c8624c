// setp, set and testp. A comparison is the set of orders for which it holds.
#include <cmath>

#include "warp.h"

namespace stand_in {
namespace {

enum Order : unsigned { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

template <class T> Word order_of(T a, T b) { return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED; }

unsigned accepted_orders(const std::string &comparison) {
    static const std::map<std::string, unsigned> ORDERS{
        {"eq", EQUAL},           {"ne", LESS | GREATER},  {"lt", LESS},       {"lo", LESS},
        {"le", LESS | EQUAL},    {"ls", LESS | EQUAL},    {"gt", GREATER},    {"hi", GREATER},
        {"ge", GREATER | EQUAL}, {"hs", GREATER | EQUAL}, {"nan", UNORDERED}, {"num", LESS | EQUAL | GREATER},
    };
    return comparison.ends_with('u') ? ORDERS.at(comparison.substr(0, 2)) | UNORDERED : ORDERS.at(comparison);
}

template <class T> Handler class_test(const Opcode &op) {
    if (op.has("finite")) return lanewise([](T a) { return std::isfinite(a); });
    if (op.has("infinite")) return lanewise([](T a) { return std::isinf(a); });
    if (op.has("number")) return lanewise([](T a) { return a == a; });
    if (op.has("notanumber")) return lanewise([](T a) { return a != a; });
    return nullptr;
}

}  // namespace

Handler comparison_handler(const Opcode &op) {
    const Type &type = op.type();
    if (op.name == "testp") return type.bits == 32 ? class_test<float>(op) : class_test<double>(op);
    if ((op.name != "setp" && op.name != "set") || op.has("ftz")) return nullptr;
    Word accepted = accepted_orders(op.modifiers[0]);
    Word truth = op.name == "set" && op.types[0].name == "f32" ? to_word(1.0f) : ~Word();
    auto result = [=](auto a, auto b) { return order_of(a, b) & accepted ? truth : 0; };
    if (type.name == "f32") return lanewise([=](float a, float b) { return result(a, b); });
    if (type.name == "f64") return lanewise([=](double a, double b) { return result(a, b); });
    if (!type.is_integer()) return nullptr;
    Extend value(type);
    if (type.is_signed) return lanewise([=](Word a, Word b) { return result(int64_t(value(a)), int64_t(value(b))); });
    return lanewise([=](Word a, Word b) { return result(value(a), value(b)); });
}

}  // namespace stand_in
