// Products that visit only the winners of a pooled operand. After 2×2 pooling three values in four are zero, and
// after a ReLU many more.
//
// Sets of winners are bit masks. Vectors can build those, and walking one stores nothing, whereas appending to a
// list holds up every later load until the CPU knows where the store goes.

#include "products/image.cl"

// Masks are built in words of 32 bits, and walked two words at a time.
#define PAIRS(bits) CEIL_DIV(bits, 64)
#define FOR_BITS(index, low, high, pair)                                                            \
  for (ulong rest = (ulong)as_uint(high) << 32 | as_uint(low); rest != 0; rest &= rest - 1)         \
    for (int index = (pair) * 64 + (int)popcount(~rest & (rest - 1)), once = 1; once; once = 0)

// Scratch memory holds floats, so integers pass through it as bits.
#define as_vec OF_WIDTH(as_float, WIDTH)

// A patch is (KERNEL_Y, KERNEL_X, LANES). It is handled in tiles that fit the registers.
#define FOR_PATCH_TILES(ky, kx, at)                                                                            \
  ROLLED(down, KERNEL_Y / TILE_Y) ROLLED(across, KERNEL_X / TILE_X) ROLLED(piece, LANES / WIDTH / TILE_VECTORS) \
    for (int ky = down * TILE_Y, kx = across * TILE_X, at = piece * TILE_VECTORS * WIDTH, once = 1; once; once = 0)
#define FOR_TILE(i, j, v) UNROLLED(i, TILE_Y) UNROLLED(j, TILE_X) UNROLLED(v, TILE_VECTORS)
#define PATCH_FLOATS (KERNEL_Y * KERNEL_X * LANES)
#define IN_PATCH(ky, kx, at) (((ky) * KERNEL_X + (kx)) * LANES + (at))
// The same place in an image in scratch memory, whose rows are PITCH floats apart.
#define IN_IMAGE(ky, kx, at) ((ky) * DILATION_Y * PITCH + (kx) * DILATION_X * LANES + (at))
