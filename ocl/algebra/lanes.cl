// For kernels that give each vector lane a problem of its own, out of COUNT. A step takes WIDTH of them.
// Its numbers lie in `work`: WORK_SIZE vectors of scratch memory on a CPU, and registers on a GPU.

#include "vectors.cl"

#if CPU_SHAPES
#define WORK GLOBAL vec*
#define SCRATCH_ARGUMENT , OUT(float) scratch
#define DECLARE_WORK WORK work = (WORK)scratch + GLOBAL_ID * WORK_SIZE
#define FOR_WORK(i, from, to) for (int i = (from); i < (to); i++)
#else
#define WORK vec*
#define SCRATCH_ARGUMENT
#define DECLARE_WORK vec work[WORK_SIZE]
#define FOR_WORK(i, from, to) _Pragma("unroll") for (int i = (from); i < (to); i++)
#endif

#if WIDTH > 1
#define evens(a, b) ((vec)((a).even, (b).even))
#define odds(a, b) ((vec)((a).odd, (b).odd))
#endif

FUNCTION void transpose_tile(vec* tile) {
#if WIDTH > 1
  UNROLLED(pass, WIDTH == 16 ? 4 : WIDTH == 8 ? 3 : WIDTH / 2) {
    vec before[WIDTH];
    UNROLLED(i, WIDTH) before[i] = tile[i];
    UNROLLED(i, WIDTH / 2) {
      tile[i] = evens(before[2 * i], before[2 * i + 1]);
      tile[i + WIDTH / 2] = odds(before[2 * i], before[2 * i + 1]);
    }
  }
#endif
}

// Of (COUNT, length) rows, tile[i] gets column at + i of those from `first` on. Lanes past the last row repeat it.
FUNCTION void load_tile(vec* tile, GLOBAL const float* rows, int first, int at, int length) {
  UNROLLED(i, WIDTH) tile[i] = load_row(rows + min(first + i, COUNT - 1) * length, at, length);
  transpose_tile(tile);
}

FUNCTION void store_tile(vec* tile, GLOBAL float* rows, int first, int at, int length) {
  transpose_tile(tile);
  UNROLLED(i, WIDTH) if (first + i < COUNT) store_row(rows + (first + i) * length, at, length, tile[i]);
}
