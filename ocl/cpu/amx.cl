// Intel's AMX, in the place of a register tile of words. The sums have two halves of AMX_ROWS rows by 32 columns, and a
// step takes AMX_DEPTH words along K. Both numbers are at most 16.
//
// Its registers 0 to 3 hold the sums, 4 and 5 the halves of the left operand, and 6 and 7 the right operand's columns.
// Each thread has its own, which other libraries set up otherwise. So a work-item configures and releases them.

#include "cpu/words.cl"

#ifndef AMX
#define AMX 0
#define configure_amx()
#define release_amx()
#else
#if WORDS == BFLOAT16_WORDS
#define AMX_MULTIPLY(sums, left, right) __asm__ volatile("tdpbf16ps %tmm" #right ", %tmm" #left ", %tmm" #sums)
#else
#define AMX_MULTIPLY(sums, left, right) __asm__ volatile("tdpbusd %tmm" #right ", %tmm" #left ", %tmm" #sums)
#endif
#define AMX_MOVE(text, words, pitch) __asm__ volatile(text : : "r"((long)(words)), "r"(4L * (pitch)) : "memory")
#define AMX_LOAD(tile, words, pitch) AMX_MOVE("tileloadd (%0, %1), %%tmm" #tile, words, pitch)
#define AMX_STORE(tile, words, pitch) AMX_MOVE("tilestored %%tmm" #tile ", (%0, %1)", words, pitch)

// The 64 bytes that ldtilecfg reads. What isn't named must be zero.
typedef struct { uchar palette, start_row, reserved[14]; ushort row_bytes[16]; uchar rows[16]; } AmxConfiguration;
static constant AmxConfiguration amx_configuration = {
    .palette = 1,
    .row_bytes = {64, 64, 64, 64, 4 * AMX_DEPTH, 4 * AMX_DEPTH, 64, 64},
    .rows = {AMX_ROWS, AMX_ROWS, AMX_ROWS, AMX_ROWS, AMX_ROWS, AMX_ROWS, AMX_DEPTH, AMX_DEPTH},
};

FUNCTION void configure_amx(void) { __asm__ volatile("ldtilecfg (%0)" : : "r"((long)&amx_configuration) : "memory"); }
FUNCTION void release_amx(void) { __asm__ volatile("tilerelease"); }
FUNCTION void clear_amx(void) { __asm__ volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3"); }

// A step loads AMX_DEPTH rows of 32 words on the right, and then multiplies each half. Pitches count words.
#define load_right(words) { AMX_LOAD(6, words, 32); AMX_LOAD(7, (words) + 16, 32); }
#define multiply_upper(words, pitch) { AMX_LOAD(4, words, pitch); AMX_MULTIPLY(0, 4, 6); AMX_MULTIPLY(1, 4, 7); }
#define multiply_lower(words, pitch) { AMX_LOAD(5, words, pitch); AMX_MULTIPLY(2, 5, 6); AMX_MULTIPLY(3, 5, 7); }

#define MOVE_SUMS(move, upper, lower, pitch) \
  { move(0, upper, pitch); move(1, (upper) + 16, pitch); move(2, lower, pitch); move(3, (lower) + 16, pitch); }
#endif
