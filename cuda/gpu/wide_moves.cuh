// Loads and stores of several neighbours in one instruction. The address must be a multiple of their bytes.

#include "narrow.cl"

#define METHOD __device__ __forceinline__

template <int count>
FUNCTION void load_floats(float* to, const float* from) {
  if constexpr (count == 4) {
    const float4 four = *(const float4*)from;
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  } else if constexpr (count == 2) {
    const float2 two = *(const float2*)from;
    to[0] = two.x, to[1] = two.y;
  } else {
    to[0] = *from;
  }
}

template <int count>
FUNCTION void store_floats(float* to, const float* from) {
  if constexpr (count == 1) *to = *from;
  else if constexpr (count == 2) *(float2*)to = make_float2(from[0], from[1]);
  else UNROLLED(i, count / 4)
    ((float4*)to)[i] = make_float4(from[4 * i], from[4 * i + 1], from[4 * i + 2], from[4 * i + 3]);
}

// Neighbouring entries of so many bytes, which load as one. A bfloat16 is the upper half of its word.
template <int count, int bytes>
struct __align__(count * bytes) Words {
  uint words[count * bytes / 4];

  METHOD uint word(int i) const {
    if (bytes == 4) return words[i];
    return i % 2 ? words[i / 2] & UPPER_HALF : words[i / 2] << 16;
  }
};

template <>
struct Words<1, 2> {
  ushort half;
  METHOD uint word(int) const { return (uint)half << 16; }
};
