// Tensor cores: mma in tf32 and bf16, and the moves of 8 × 8 matrices of 16 bits, as the PTX manual lays them out.
// A lane is in the group `lane / 4`, and has the place `lane % 4` in it.
#include <cmath>

#include "checker.h"
#include "traffic.h"

namespace stand_in {
namespace {

// Tensor cores cut their sums off, and don't round them.
float toward_zero(double x) {
    float nearest = x;
    return std::fabs(nearest) > std::fabs(x) && !std::isinf(nearest) ? std::nextafter(nearest, 0.0f) : nearest;
}

// m16n8: its operands are 4 results, 2 or 4 words of the left, half as many of the right, and 4 sums.
// A word holds `pack` neighbours along K.
void multiply(Warp &warp, const Instruction &instruction, unsigned pack) {
    const unsigned right_words = (instruction.operands.size() - 8) / 3, depth = 4 * right_words * pack;
    const Operand *results = instruction.operands.data(), *lefts = results + 4, *rights = lefts + 2 * right_words;
    const Operand *sums = rights + right_words;
    auto number = [&](Word word, unsigned k) {
        return from_word<float>(pack == 1 ? word & 0xffffe000 : word >> k % 2 * 16 << 16);
    };
    double left[16][16], right[16][8], product[16][8] = {};
    for (unsigned k = 0; k < depth; k++) {
        unsigned place = k / pack % 4, word = k / pack / 4;
        for (unsigned row = 0; row < 16; row++)
            left[row][k] = number(warp[lefts[2 * word + row / 8]][row % 8 * 4 + place], k);
        for (unsigned column = 0; column < 8; column++)
            right[k][column] = number(warp[rights[word]][column * 4 + place], k);
    }
    for (unsigned row = 0; row < 16; row++)
        for (unsigned k = 0; k < depth; k++)
            for (unsigned column = 0; column < 8; column++) product[row][column] += left[row][k] * right[k][column];
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        double totals[4];
        for (unsigned i = 0; i < 4; i++)
            totals[i] = product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2] + from_word<float>(warp[sums[i]][lane]);
        for (unsigned i = 0; i < 4; i++) warp[results[i]][lane] = to_word(toward_zero(totals[i]));
    }
}

// A lane holds two neighbours of its group's row, so this gives it those of its group's column.
Lanes transposed(const Lanes &matrix) {
    Lanes result;
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        unsigned column = lane / 4, row = lane % 4 * 2;
        auto entry = [&](unsigned row) { return Word(uint16_t(matrix[row * 4 + column / 2] >> column % 2 * 16)); };
        result[lane] = entry(row) | entry(row + 1) << 16;
    }
    return result;
}

// Lanes 8m to 8m + 7 give the rows of matrix m, each of 16 bytes.
template <Kind kind> Handler matrix_move(const Opcode &op) {
    unsigned count = op.has("x4") ? 4 : op.has("x2") ? 2 : 1;
    return [count, transposes = op.has("trans"), is_shared = op.has("shared")](Warp &warp, const Instruction &move) {
        const Operand *operands = move.operands.data(), *matrices = kind == Kind::read ? operands : operands + 2;
        const Lanes rows = addresses_at(warp, kind == Kind::read ? operands + count : operands, is_shared);
        for (unsigned m = 0; m < count; m++) {
            Lanes matrix = warp[matrices[m]], addresses;
            if (kind == Kind::write && transposes) matrix = transposed(matrix);
            warp.for_each_lane([&](unsigned lane) {
                addresses[lane] = rows[8 * m + lane / 4] + lane % 4 * 4;
                char *word = access<kind>(warp, addresses[lane], 4, lane % 4 ? 4 : 16);
                kind == Kind::read ? memcpy(&matrix[lane], word, 4) : memcpy(word, &matrix[lane], 4);
            });
            if (kind == Kind::read) warp[matrices[m]] = transposes ? transposed(matrix) : matrix;
            count_request(warp, move, kind, addresses, 4);
        }
    };
}

Handler whole_warp_handler(const Opcode &op) {
    if (op.has("m8n8") && op.has("b16")) {
        if (op.name == "ldmatrix") return matrix_move<Kind::read>(op);
        if (op.name == "stmatrix") return matrix_move<Kind::write>(op);
        if (op.name == "movmatrix")
            return [](Warp &warp, const Instruction &move) {
                warp[move.operands[0]] = transposed(warp[move.operands[1]]);
            };
    }
    if (!op.text.starts_with("mma.sync.aligned.m16n8k") || !(op.has("tf32") || op.has("bf16"))) return nullptr;
    return [pack = op.has("bf16") ? 2 : 1](Warp &warp, const Instruction &mma) { multiply(warp, mma, pack); };
}

}  // namespace

Handler matrix_handler(Opcode &op) {
    Handler handler = whole_warp_handler(op);
    if (handler) op.flow = Flow::whole_warp;
    return handler;
}

}  // namespace stand_in
