// Arithmetic on floats and doubles. What a GPU only approximates is computed as well as the host can.
#include <cfenv>
#include <cmath>

#include "warp.h"

namespace stand_in {
namespace {

template <class T> T flushed(T x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }

// Applies .ftz to the operands and the result, and .sat to the result.
template <class Function, class T, class... Sources>
Handler modified(const Opcode &op, Function function, T (Function::*)(Sources...) const) {
    bool flushes = op.has("ftz"), saturates = op.has("sat");
    if (!flushes && !saturates) return lanewise(function);
    return lanewise([=](Sources... x) {
        T result = flushes ? flushed(function(flushed(x)...)) : function(x...);
        return saturates ? (result > 0 ? std::min<T>(result, 1) : 0) : result;
    });
}

// The smaller, or with `larger` the larger. A NaN loses unless it `spreads`, and -0 is below +0.
template <class T> T extreme(T a, T b, bool larger, bool spreads) {
    if (a != a || b != b) return (a != a) == spreads ? a : b;
    return (a == b ? std::signbit(a) : a < b) == larger ? b : a;
}

template <class T> Handler handler_in(const Opcode &op) {
    auto of = [&](auto function) { return modified(op, function, &decltype(function)::operator()); };
    if (op.name == "add") return of([](T a, T b) { return a + b; });
    if (op.name == "sub") return of([](T a, T b) { return a - b; });
    if (op.name == "mul") return of([](T a, T b) { return a * b; });
    if (op.name == "div") return of([](T a, T b) { return a / b; });
    if (op.name == "fma" || op.name == "mad") return of([](T a, T b, T c) { return std::fma(a, b, c); });
    if (op.name == "neg") return of([](T a) { return -a; });
    if (op.name == "abs") return of([](T a) { return std::fabs(a); });
    if (op.name == "rcp") return of([](T a) { return 1 / a; });
    if (op.name == "sqrt") return of([](T a) { return std::sqrt(a); });
    if (op.name == "rsqrt") return of([](T a) { return T(1 / std::sqrt(double(a))); });
    if (op.name == "copysign") return lanewise([](T sign, T a) { return std::copysign(a, sign); });
    if ((op.name == "min" || op.name == "max") && !op.has("abs"))
        return of([larger = op.name == "max", spreads = op.has("NaN")](T a, T b) {
            return extreme(a, b, larger, spreads);
        });
    static const std::map<std::string, T (*)(T)> APPROXIMATED{
        {"ex2", std::exp2}, {"lg2", std::log2}, {"sin", std::sin}, {"cos", std::cos}, {"tanh", std::tanh}};
    if (!APPROXIMATED.contains(op.name)) return nullptr;
    return of([function = APPROXIMATED.at(op.name)](T a) { return function(a); });
}

}  // namespace

Handler with_rounding(const Opcode &op, Handler handler) {
    int mode = op.has("rz") || op.has("rzi")   ? FE_TOWARDZERO
               : op.has("rm") || op.has("rmi") ? FE_DOWNWARD
               : op.has("rp") || op.has("rpi") ? FE_UPWARD
                                               : FE_TONEAREST;
    if (!handler || mode == FE_TONEAREST) return handler;
    return [=](Warp &warp, const Instruction &instruction) {
        std::fesetround(mode);
        handler(warp, instruction);
        std::fesetround(FE_TONEAREST);
    };
}

Handler float_handler(const Opcode &op) {
    if (op.type().name == "f32") return with_rounding(op, handler_in<float>(op));
    if (op.type().name == "f64") return with_rounding(op, handler_in<double>(op));
    return nullptr;
}

}  // namespace stand_in
