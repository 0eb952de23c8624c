// The state of 32 threads that run together, and the way from a function of one lane to an instruction's handler.
#pragma once

#include <bit>
#include <cstring>
#include <utility>

#include "module.h"

namespace stand_in {

using Mask = uint32_t;  // a bit for each lane
constexpr Mask ALL_LANES = ~0u;

// Lanes that are at the same instruction.
struct Path {
    unsigned place;
    Mask lanes;
};

// A cp.async that has read its source, and lands at the wait for its group.
struct AsyncCopy {
    Word destination;
    unsigned bytes, group;
    char values[16];
};

struct Warp {
    Module *module;
    Lanes *registers;
    unsigned first_thread;
    Mask present, alive;      // a block's last warp may lack lanes
    Mask active;              // those that carry out the instruction at hand
    unsigned lane;            // the one that a fault is blamed on
    std::vector<Path> paths;  // by place
    Time synchronised_at;
    std::array<bool, WARP_SIZE> carries;
    std::array<std::vector<AsyncCopy>, WARP_SIZE> copies;
    std::array<unsigned, WARP_SIZE> committed_groups;

    Lanes &operator[](Operand operand) {
        return operand.is_constant ? module->constants[operand.index] : registers[operand.index];
    }

    Mask lanes_where(Operand predicate) {
        const Lanes &values = (*this)[predicate];
        Mask lanes = 0;
        for (unsigned i = 0; i < WARP_SIZE; i++) lanes |= Mask(values[i] & 1) << i;
        return predicate.negated ? ~lanes : lanes;
    }

    template <class Body> void for_each_lane(Body body) {
        for (Mask rest = active; rest; rest &= rest - 1) body(lane = std::countr_zero(rest));
    }

    // Lets these lanes go on at `place`, together with any that are there already.
    void send(Mask lanes, unsigned place) {
        if (!lanes) return;
        auto next = std::find_if(paths.begin(), paths.end(), [&](Path path) { return path.place >= place; });
        if (next != paths.end() && next->place == place)
            next->lanes |= lanes;
        else
            paths.insert(next, {place, lanes});
    }
};

template <class T> T from_word(Word word) {
    if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(uint32_t(word));
    else if constexpr (std::is_same_v<T, double>) return std::bit_cast<double>(word);
    else return T(word);
}

// A GPU's arithmetic has one NaN among floats.
inline Word to_word(float x) { return x != x ? 0x7fffffff : std::bit_cast<uint32_t>(x); }
inline Word to_word(double x) { return std::bit_cast<Word>(x); }
template <std::integral T> Word to_word(T x) { return x; }

template <class... Sources, class Function, size_t... positions>
void apply_to_lanes(Warp &warp, const Instruction &instruction, Function function, std::index_sequence<positions...>) {
    if (instruction.operands.size() != 1 + sizeof...(Sources))
        throw Error{CUDA_ERROR_INVALID_PTX, "the stand-in lacks this form of the instruction"};
    Word *result = warp[instruction.operands[0]].data();
    const Word *sources[] = {warp[instruction.operands[1 + positions]].data()...};
    auto compute = [&](unsigned i) { result[i] = to_word(function(from_word<Sources>(sources[positions][i])...)); };
    if (warp.active != ALL_LANES) return warp.for_each_lane(compute);
#pragma GCC ivdep
    for (unsigned i = 0; i < WARP_SIZE; i++) compute(i);
}

template <class Function, class Result, class... Sources>
Handler lanewise(Function function, Result (Function::*)(Sources...) const) {
    return [function](Warp &warp, const Instruction &instruction) {
        apply_to_lanes<Sources...>(warp, instruction, function, std::index_sequence_for<Sources...>());
    };
}

// The first operand gets the function of the others, which are read as the types of its parameters.
template <class Function> Handler lanewise(Function function) { return lanewise(function, &Function::operator()); }

}  // namespace stand_in
