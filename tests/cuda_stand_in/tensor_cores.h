// PTX's mma.sync.aligned.m16n8k8 on tf32 and m16n8k16 on bf16, with the fragments that the PTX manual describes.
// Also ldmatrix and cp.async, which feed them. A lane is in the group `lane / 4`, and has the place `lane % 4` in it.

namespace stand_in {

inline void to_tf32(unsigned &word, float x) { word = x != x ? 0x7fffe000 : __float_as_uint(x) + 0x1000 & 0xffffe000; }

inline unsigned to_bf16(float x) {
    return x != x ? 0x7fff : __float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1) >> 16;
}

inline void to_bf16x2(unsigned &word, float upper, float lower) { word = to_bf16(upper) << 16 | to_bf16(lower); }

inline void keep(unsigned) {}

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

// A shared address has 32 bits, so the upper half is that of the pointer that was converted last.
inline size_t upper_half;

STAND_IN_UNCHECKED inline size_t to_shared(const void *pointer) {
    upper_half = size_t(pointer) >> 32 << 32;
    return unsigned(size_t(pointer));
}

// Unlike its callers, this is checked.
__attribute__((noinline)) inline void move_16_bytes(void *to, const void *from) {
    *static_cast<float4 *>(to) = *static_cast<const float4 *>(from);
}

template <bool transposed>
STAND_IN_UNCHECKED void load_matrices(unsigned &w0, unsigned &w1, unsigned &w2, unsigned &w3, unsigned address) {
    static unsigned short rows[warpSize][8];
    const unsigned own = lane(), g = own / 4, t = own % 4;
    float4 row;
    move_16_bytes(&row, reinterpret_cast<void *>(upper_half | address));
    __builtin_memcpy(rows[own], &row, 16);
    shuffle(~0u, 0, 0);
    unsigned *words[] = {&w0, &w1, &w2, &w3};
    for (int i = 0; i < 4; i++)
        *words[i] = transposed ? rows[8 * i + 2 * t][g] | rows[8 * i + 2 * t + 1][g] << 16
                               : rows[8 * i + g][2 * t] | rows[8 * i + g][2 * t + 1] << 16;
    shuffle(~0u, 0, 0);
}

// cp.async spoils its target at once, and copies as late as it may.
struct Copies {
    static constexpr unsigned room = 512;
    struct {
        void *to;
        const void *from;
        unsigned batch;
    } ring[room];
    unsigned begun, done, batches;
};
inline Copies copies_of_thread[1024];
alignas(16) inline const unsigned zeros[4] = {}, not_numbers[4] = {~0u, ~0u, ~0u, ~0u};

STAND_IN_UNCHECKED inline void forget_copies() {
    Copies &own = copies_of_thread[threadIdx.x];
    own.done = own.begun;
}

STAND_IN_UNCHECKED inline void copy_async(unsigned address, const void *from, unsigned bytes) {
    Copies &own = copies_of_thread[threadIdx.x];
    void *to = reinterpret_cast<void *>(upper_half | address);
    move_16_bytes(to, not_numbers);
    own.ring[own.begun++ % own.room] = {to, bytes ? from : zeros, own.batches};
}

STAND_IN_UNCHECKED inline void commit_copies() { copies_of_thread[threadIdx.x].batches++; }

STAND_IN_UNCHECKED inline void wait_for_copies(unsigned pending) {
    Copies &own = copies_of_thread[threadIdx.x];
    for (; own.done != own.begun && own.ring[own.done % own.room].batch + pending < own.batches; own.done++)
        move_16_bytes(own.ring[own.done % own.room].to, own.ring[own.done % own.room].from);
}

}  // namespace stand_in

#define __cvta_generic_to_shared stand_in::to_shared
