// Intel's AMX for an x86 processor that lacks it, after the instruction pages of Intel's manual. The processor raises
// SIGILL at each such instruction, and a handler decodes and does it. So the very machine code is tested.
//
// It also stands in for Linux's arch_prctl, before whose permission nothing handles SIGILL. Whatever the manual makes
// a fault ends the process. AMX_FAULT plants one: "refused", "crash", "bytes" or "bfloat16".

typedef unsigned char u8;
typedef unsigned short u16;
typedef struct { void* handler; long mask[16]; int flags; void* restorer; } Action;
typedef struct { long before[5], registers[16]; const u8* next; } Context;

int sigaction(int, const Action*, Action*), strcmp(const char*, const char*), dprintf(int, const char*, ...);
int* __errno_location(void);
char* getenv(const char*);
void abort(void);

typedef union { u8 bytes[64]; signed char signed_bytes[64]; u16 halves[32]; int ints[16]; float floats[16]; } Row;
typedef struct { u8 palette, start_row, reserved[14]; u16 row_bytes[16]; u8 rows[16]; } Configuration;
static __thread Configuration shapes;
static __thread Row tiles[8][16];
long multiplies, configured_threads;

static int is_planted(const char* fault) { return getenv("AMX_FAULT") && !strcmp(getenv("AMX_FAULT"), fault); }

#define REQUIRE(condition) if (!(condition)) dprintf(2, "AMX faults unless %s\n", #condition), abort()

static void reset(const Configuration* wanted) {
  __atomic_add_fetch(&configured_threads, wanted->palette - shapes.palette, __ATOMIC_RELAXED);
  shapes = *wanted;
  __builtin_memset(tiles, 0, sizeof tiles);
}

static void configure(const Configuration* wanted) {
  REQUIRE(wanted->palette == 1 && wanted->start_row == 0);
  for (int i = 0; i < 14; i++) REQUIRE(wanted->reserved[i] == 0);
  for (int i = 0; i < 16; i++) {
    REQUIRE(wanted->row_bytes[i] <= (i < 8 ? 64 : 0) && wanted->rows[i] <= (i < 8 ? 16 : 0));
    REQUIRE(!wanted->row_bytes[i] == !wanted->rows[i]);
  }
  reset(wanted);
}

static void require_valid(int tile) { REQUIRE(shapes.palette && tile < 8 && shapes.rows[tile]); }

static void move(int tile, u8* memory, long pitch, int stores) {
  require_valid(tile);
  REQUIRE(shapes.row_bytes[tile] % 4 == 0);
  if (!stores) __builtin_memset(tiles[tile], 0, sizeof tiles[tile]);
  for (int row = 0; row < shapes.rows[tile]; row++, memory += pitch)
    __builtin_memcpy(stores ? memory : tiles[tile][row].bytes, stores ? tiles[tile][row].bytes : memory,
                     shapes.row_bytes[tile]);
}

static float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

static float widened(u16 half) {
  const union { unsigned bits; float number; } whole = {(unsigned)half << 16};
  return flushed(whole.number);
}

// The even and the odd products have a sum each, and those are added before they join the result.
static float sum_of_pairs(float before, const Row* left, const Row* right, int column, int depth) {
  float sums[2] = {0, 0};
  for (int k = 0; k < 2 * depth; k++) {
    const float a = widened(left->halves[k]), b = widened(right[k / 2].halves[2 * column + k % 2]);
    sums[k % 2] = flushed(__builtin_fmaf(a, b, sums[k % 2]));
  }
  return flushed(flushed(before) + flushed(sums[0] + sums[1]));
}

static void multiply(int sums, int left, int right, int of_bytes) {
  require_valid(sums), require_valid(left), require_valid(right);
  REQUIRE(sums != left && sums != right && left != right);
  REQUIRE(shapes.rows[sums] == shapes.rows[left] && shapes.row_bytes[sums] == shapes.row_bytes[right]);
  REQUIRE(shapes.row_bytes[left] == 4 * shapes.rows[right] && shapes.row_bytes[sums] % 4 == 0);
  const int depth = shapes.rows[right] - (sums == 3 && is_planted(of_bytes ? "bytes" : "bfloat16"));
  for (int row = 0; row < shapes.rows[sums]; row++)
    for (int column = 0; column < shapes.row_bytes[sums] / 4; column++) {
      Row *result = &tiles[sums][row], *own = &tiles[left][row];
      if (!of_bytes) result->floats[column] = sum_of_pairs(result->floats[column], own, tiles[right], column, depth);
      else for (int k = 0; k < 4 * depth; k++)
        result->ints[column] += (unsigned)(own->bytes[k] * tiles[right][k / 4].signed_bytes[4 * column + k % 4]);
    }
  __atomic_add_fetch(&multiplies, 1, __ATOMIC_RELAXED);
}

static long general_register(const Context* context, int number) {
  static const int places[8] = {13, 14, 12, 11, 15, 10, 9, 8};  // of rax to rdi, which Linux saves after r8 to r15
  return context->registers[number < 8 ? places[number] : number - 8];
}

// All are VEX.128.0F38.W0, in three bytes of prefix, an opcode and a ModRM byte.
static void handle(int signal, void* information, Context* context) {
  const u8* code = context->next;
  REQUIRE(code[0] == 0xc4 && (code[1] & 31) == 2 && !(code[2] & 0x84));
  const int r = ~code[1] >> 4 & 8, x = ~code[1] >> 3 & 8, b = ~code[1] >> 2 & 8, third = ~code[2] >> 3 & 15;
  const int prefix = code[2] & 3, opcode = code[3], mode = code[4] >> 6, first = r | code[4] >> 3 & 7;
  const int second = b | code[4] & 7, has_index = mode != 3 && second % 8 == 4;
  enum { NONE, P66, F3, F2 };
  long address = 0, index = 0;
  code += 5;
  if (mode != 3) {
    const int base = has_index ? b | *code & 7 : second, indexing = has_index ? x | *code >> 3 & 7 : 4;
    REQUIRE(mode || base % 8 != 5);  // our kernels have every address in a register
    if (indexing != 4) index = general_register(context, indexing) << (*code >> 6);
    code += has_index;
    address = general_register(context, base) + (mode == 1 ? *(signed char*)code : mode == 2 ? *(int*)code : 0);
    code += mode * mode;
  }
  context->next = code;
  if (opcode == 0x5c && prefix == F3 && mode == 3) return multiply(first, second, third, 0);  // tdpbf16ps
  if (opcode == 0x5e && prefix == P66 && mode == 3) return multiply(first, second, third, 1);  // tdpbusd
  REQUIRE(third == 0);
  if (opcode == 0x4b && has_index && prefix >= F3) return move(first, (u8*)address, index, prefix == F3);
  REQUIRE(opcode == 0x49);
  if (prefix == NONE && mode != 3 && !first) return configure((const Configuration*)(address + index));
  if (prefix == NONE && mode == 3 && !first && !second) return reset(&(Configuration){0});  // tilerelease
  REQUIRE(prefix == F2 && mode == 3 && !second);  // tilezero
  require_valid(first);
  __builtin_memset(tiles[first], 0, sizeof tiles[first]);
}

long syscall(long number, long first, long second, long third, long fourth, long fifth, long sixth) {
  if (number == 158 && first == 0x1023) {
    if (second != 18 || is_planted("refused")) return -1;
    return is_planted("crash") ? 0 : sigaction(4, &(Action){.handler = handle, .flags = 4}, 0);  // with SA_SIGINFO
  }
  register long r10 __asm__("r10") = fourth, r8 __asm__("r8") = fifth, r9 __asm__("r9") = sixth;
  __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third), "r"(r10), "r"(r8), "r"(r9)
                   : "rcx", "r11", "memory");
  return number < 0 && number > -4096 ? *__errno_location() = -number, -1 : number;
}
