// Loads, stores and atomics.
#include "checker.h"
#include "traffic.h"

namespace stand_in {
namespace {

// What one lane moves: `count` numbers of one type.
struct Transfer {
    unsigned count, bytes;
    bool is_shared;

    Transfer(const Opcode &op)
        : count(op.has("v8") ? 8 : op.has("v4") ? 4 : op.has("v2") ? 2 : 1),
          bytes(count * op.type().bytes()),
          is_shared(op.has("shared")) {}
};

// NVRTC loads three neighbours as a vector of four, even at an array's end. Aligned, that can't fault, so only the
// numbers that are used are checked.
template <class T, Kind kind> Handler load(const Opcode &op) {
    return [transfer = Transfer(op), value = Extend(op.type())](Warp &warp, const Instruction &instruction) {
        const Operand *results = instruction.operands.data();
        Lanes addresses = addresses_at(warp, results + transfer.count, transfer.is_shared);
        auto load_numbers = [&](unsigned first, unsigned end) {
            warp.for_each_lane([&](unsigned lane) {
                require_aligned(warp, addresses[lane], transfer.bytes);
                char *place = access<kind>(warp, addresses[lane] + first * sizeof(T), (end - first) * sizeof(T), 1);
                for (unsigned i = first; i < end; i++)
                    warp.registers[results[i].index][lane] = value(reinterpret_cast<T *>(place)[i - first]);
            });
        };
        auto is_used = [&](Operand result) { return transfer.count == 1 || warp.module->mentions[result.index] > 1; };
        if (std::all_of(results, results + transfer.count, is_used))
            load_numbers(0, transfer.count);
        else
            for (unsigned i = 0; i < transfer.count; i++)
                if (is_used(results[i])) load_numbers(i, i + 1);
        count_request(warp, instruction, Kind::read, addresses, transfer.bytes);
    };
}

template <class T> Handler store(const Opcode &op) {
    return [transfer = Transfer(op)](Warp &warp, const Instruction &instruction) {
        const Operand *operands = instruction.operands.data();
        Lanes addresses = addresses_at(warp, operands, transfer.is_shared);
        warp.for_each_lane([&](unsigned lane) {
            char *place = access<Kind::write>(warp, addresses[lane], transfer.bytes, transfer.bytes);
            for (unsigned i = 0; i < transfer.count; i++) reinterpret_cast<T *>(place)[i] = warp[operands[2 + i]][lane];
        });
        count_request(warp, instruction, Kind::write, addresses, transfer.bytes);
    };
}

template <class T> Handler load_or_store(const Opcode &op) {
    if (op.name == "st") return store<T>(op);
    return op.has("nc") ? load<T, Kind::cached_read>(op) : load<T, Kind::read>(op);
}

// What an atomic stores, from the old value and the lane's operands. Only cas has a second.
using Update = std::function<Word(Word old, Word first, Word second)>;

Update atomic_update(const Opcode &op) {
    Extend value(op.type());
    auto less = [=](Word a, Word b) {
        return value.is_signed ? int64_t(value(a)) < int64_t(value(b)) : value(a) < value(b);
    };
    if (op.has("add") && op.has("f32"))
        return [](Word old, Word x, Word) { return to_word(from_word<float>(old) + from_word<float>(x)); };
    if (op.has("add") && op.has("f64"))
        return [](Word old, Word x, Word) { return to_word(from_word<double>(old) + from_word<double>(x)); };
    if (!op.type().is_integer()) return nullptr;
    if (op.has("add")) return [](Word old, Word x, Word) { return old + x; };
    if (op.has("and")) return [](Word old, Word x, Word) { return old & x; };
    if (op.has("or")) return [](Word old, Word x, Word) { return old | x; };
    if (op.has("xor")) return [](Word old, Word x, Word) { return old ^ x; };
    if (op.has("exch")) return [](Word, Word x, Word) { return x; };
    if (op.has("min")) return [=](Word old, Word x, Word) { return less(x, old) ? x : old; };
    if (op.has("max")) return [=](Word old, Word x, Word) { return less(old, x) ? x : old; };
    if (op.has("cas")) return [=](Word old, Word expected, Word x) { return value(old) == value(expected) ? x : old; };
    return nullptr;
}

// atom returns the old value, and red doesn't.
Handler atomic(const Opcode &op) {
    Update update = atomic_update(op);
    if (!update) return nullptr;
    return [update, transfer = Transfer(op), returns = op.name == "atom"](Warp &warp, const Instruction &instruction) {
        const auto &operands = instruction.operands;
        const Operand *address = &operands[returns];
        Lanes addresses = addresses_at(warp, address, transfer.is_shared);
        warp.for_each_lane([&](unsigned lane) {
            char *place = access<Kind::atomic>(warp, addresses[lane], transfer.bytes, transfer.bytes);
            Word old = 0;
            memcpy(&old, place, transfer.bytes);
            Word updated = update(old, warp[address[2]][lane], warp[operands.back()][lane]);
            memcpy(place, &updated, transfer.bytes);
            if (returns) warp[operands[0]][lane] = old;
        });
        count_request(warp, instruction, Kind::write, addresses, transfer.bytes);
    };
}

// The parser's own instruction, which copies a call's argument or result.
void pass(Warp &warp, const Instruction &instruction) {
    const auto &operands = instruction.operands;
    Word to = warp[operands[0]][0], from = warp[operands[1]][0], bytes = warp[operands[2]][0];
    warp.for_each_lane([&](unsigned) {
        memcpy(access<Kind::write>(warp, to, bytes, 1), access<Kind::read>(warp, from, bytes, 1), bytes);
    });
}

}  // namespace

Handler memory_handler(const Opcode &op) {
    if (op.name == "pass") return pass;
    if (op.name == "atom" || op.name == "red") return atomic(op);
    if (op.name != "ld" && op.name != "ldu" && op.name != "st") return nullptr;
    switch (op.type().bits) {
        case 8: return load_or_store<uint8_t>(op);
        case 16: return load_or_store<uint16_t>(op);
        case 32: return load_or_store<uint32_t>(op);
        default: return load_or_store<uint64_t>(op);
    }
}

}  // namespace stand_in
