// What both passes through time share. A work-group takes a BAND of samples through all STEPS, so no launch and no
// other group is waited for in between. Its memory and its sums lie in scratch memory.
//
// A cell file, included first, gives the step itself. It has GATES sums for each of OUTPUTS, MEMORIES vectors that it
// carries (the first is its output), and KEPT vectors for its backward pass.

#define GATE_COLUMNS (GATES * OUTPUTS)
#define PITCH (VECTORS(OUTPUTS) * WIDTH)
// Room for a vector that starts in the last column.
#define SUMS_PITCH (BLOCKS * LANES + WIDTH)

#define IN_TEAM(i, count) for (int i = LOCAL_ID; i < (count); i += GROUP_SIZE)
#define FOR_BAND(row, at) \
  IN_TEAM(index, BAND * VECTORS(OUTPUTS)) \
    for (int row = index / VECTORS(OUTPUTS), at = index % VECTORS(OUTPUTS) * WIDTH, once = 1; once; once = 0)
#define MEMORY(m, row, at) (scratch + ((m) * BAND + (row)) * PITCH + (at))
#define TIME(step) (REVERSE ? STEPS - 1 - (step) : (step))
#define LENGTH(sample) (RAGGED ? lengths[sample] : STEPS)

// A GPU needs several loads in flight, and a CPU needs its registers.
#if CPU_SHAPES
#define DOWN_THE_DEPTH ROLLED
#else
#define DOWN_THE_DEPTH(k, count) _Pragma("unroll 8") for (int k = 0; k < (count); k++)
#endif

// sums = left × weights, which are packed as (BLOCKS, DEPTH, LANES). Work-items take turns at tiles of TILE_ROWS ×
// TILE_VECTORS: a register tile on a CPU, and on a GPU one column, so that neighbours read neighbouring weights.
FUNCTION void multiply(GLOBAL float* sums, GLOBAL const float* left, int left_pitch, GLOBAL const float* packed) {
  const int down = BAND / TILE_ROWS, across = BLOCKS * LANES / (TILE_VECTORS * WIDTH);
  IN_TEAM(turn, down * across) {
    const int top = (CPU_SHAPES ? turn % down : turn / across) * TILE_ROWS;
    const int column = (CPU_SHAPES ? turn / down : turn % across) * TILE_VECTORS * WIDTH;
    GLOBAL const float* weights = packed + column / LANES * DEPTH * LANES + column % LANES;
    vec tile[TILE_ROWS][TILE_VECTORS];
    UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) tile[i][v] = 0.0f;
    DOWN_THE_DEPTH(k, DEPTH) {
      vec weight[TILE_VECTORS];
      UNROLLED(v, TILE_VECTORS) weight[v] = load(weights + k * LANES + v * WIDTH);
      UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) tile[i][v] += left[(top + i) * left_pitch + k] * weight[v];
    }
    UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS)
      store(sums + (top + i) * SUMS_PITCH + column + v * WIDTH, tile[i][v]);
  }
}
