// PTX's mma.sync.aligned.m16n8k8 on tf32 and m16n8k16 on bf16, with the fragments that the PTX manual describes.
// A lane is in the group `lane / 4`, and has the place `lane % 4` in it.

namespace stand_in {

inline void to_tf32(unsigned &word, float x) { word = x != x ? 0x7fffe000 : __float_as_uint(x) + 0x1000 & 0xffffe000; }

inline unsigned to_bf16(float x) {
    return x != x ? 0x7fff : __float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1) >> 16;
}

inline void to_bf16x2(unsigned &word, float upper, float lower) { word = to_bf16(upper) << 16 | to_bf16(lower); }

inline unsigned operands[warpSize][6];  // only one warp runs at a time

template <bool bf16> STAND_IN_UNCHECKED void mma(float &c0, float &c1, float &c2, float &c3, unsigned a0, unsigned a1,
                                                 unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    const unsigned own = lane(), given[] = {a0, a1, a2, a3, b0, b1};
    for (int i = 0; i < 6; i++) operands[own][i] = given[i];
    shuffle(~0u, 0, 0);
    float *sums[] = {&c0, &c1, &c2, &c3};
    for (int i = 0; i < 4; i++) {
        const unsigned row = own / 4 + 8 * (i / 2), column = own % 4 * 2 + i % 2;
        for (int k = 0; k < (bf16 ? 16 : 8); k++) {
            const int word = bf16 ? k / 2 : k;
            unsigned a = operands[row % 8 * 4 + word % 4][row / 8 + 2 * (word / 4)];
            unsigned b = operands[column * 4 + word % 4][4 + word / 4];
            if (bf16 && k % 2 == 0) a <<= 16, b <<= 16;
            const unsigned kept = bf16 ? 0xffff0000 : 0xffffe000;
            *sums[i] += __builtin_bit_cast(float, a & kept) * __builtin_bit_cast(float, b & kept);
        }
    }
    shuffle(~0u, 0, 0);
}

}  // namespace stand_in
