// The multiply-add of a register tile. Its operands are 32-bit words, which kernels move as if they were floats.
// WORDS says what one holds: a float, or several neighbours along K, whose products go into one sum.
// The right operand's bytes are always signed, and sums of bytes are the bits of ints.
//
// Where the processor lacks an instruction, or the compiler is a driver's, plain arithmetic gives the same sums.

#include "vectors.cl"

#define FLOAT_WORDS 0
#define BFLOAT16_WORDS 1
#define UINT8_WORDS 2
#define INT8_WORDS 3
// Unsigned bytes, whose two neighbours on the right add up to at most 128 in size, so that no pair of products saturates.
#define SMALL_PAIR_WORDS 4

#if WORDS == FLOAT_WORDS
#define multiply_add(sum, word, words) ((sum) + (word) * (words))
#define added(a, b) ((a) + (b))
#else
#define AS_INTS(x) __builtin_astype(x, ivec)
#define AS_FLOATS(x) __builtin_astype(x, vec)
#define added(a, b) (WORDS == BFLOAT16_WORDS ? (a) + (b) : AS_FLOATS(AS_INTS(a) + AS_INTS(b)))

#ifdef _VELES_EXPORT
#define X86(name) __asm__(name " %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right))
#define ARM(name, lanes) __asm__(name " %0.4s, %1." lanes ", %2." lanes : "+w"(sum) : "w"(left), "w"(right))
#if WORDS == BFLOAT16_WORDS && defined(__AVX512BF16__)
#define INSTRUCTION X86("vdpbf16ps")
#elif WORDS == BFLOAT16_WORDS && defined(__ARM_FEATURE_BF16) && WIDTH == 4
#define INSTRUCTION ARM("bfdot", "8h")
#elif WORDS == UINT8_WORDS && defined(__AVX512VNNI__)
#define INSTRUCTION X86("vpdpbusd")
#elif WORDS == UINT8_WORDS && defined(__AVXVNNI__) && WIDTH <= 8
#define INSTRUCTION X86("%{vex%} vpdpbusd")
#elif WORDS == INT8_WORDS && defined(__ARM_FEATURE_DOTPROD) && WIDTH == 4
#define INSTRUCTION ARM("sdot", "16b")
#elif WORDS == SMALL_PAIR_WORDS && (WIDTH == 16 ? defined(__AVX512BW__) : defined(__AVX2__))
#define INSTRUCTION                                                                          \
  vec pairs;                                                                                 \
  __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"                    \
          : "+v"(sum), "=&v"(pairs) : "v"(left), "v"(right), "v"(AS_FLOATS((ivec)(0x10001))))
#elif WORDS == UINT8_WORDS && WIDTH == 16 && defined(__AVX512BW__)
#define SUM_OF_PAIRS __builtin_ia32_pmaddwd512
#elif WORDS == UINT8_WORDS && WIDTH == 8 && defined(__AVX2__)
#define SUM_OF_PAIRS __builtin_ia32_pmaddwd256
#elif WORDS == UINT8_WORDS && WIDTH == 4 && defined(__SSE2__)
#define SUM_OF_PAIRS __builtin_ia32_pmaddwd128
#endif
#endif

FUNCTION vec multiply_add(vec sum, float word, vec right) {
  const vec left = word;
#ifdef INSTRUCTION
  INSTRUCTION;
  return sum;
#elif WORDS == BFLOAT16_WORDS
  sum += AS_FLOATS(AS_INTS(left) & -0x10000) * AS_FLOATS(AS_INTS(right) & -0x10000);
  return sum + AS_FLOATS(AS_INTS(left) << 16) * AS_FLOATS(AS_INTS(right) << 16);
#elif defined(SUM_OF_PAIRS)
  // x86's own multiply of bytes saturates where two products pass 32767, so the bytes are widened first.
  typedef short Shorts __attribute__((ext_vector_type(2 * WIDTH)));
  const Shorts a = __builtin_astype(left, Shorts), b = __builtin_astype(right, Shorts);
  const ivec even = AS_INTS(SUM_OF_PAIRS(a & (short)255, b << 8 >> 8));
  return AS_FLOATS(AS_INTS(sum) + even + AS_INTS(SUM_OF_PAIRS(a >> 8 & (short)255, b >> 8)));
#else
  ivec total = AS_INTS(sum);
  UNROLLED(i, 4)
    total += (AS_INTS(left) << 8 * i >> 24 & (WORDS == INT8_WORDS ? -1 : 255)) * (AS_INTS(right) << 8 * i >> 24);
  return AS_FLOATS(total);
#endif
}
#endif
