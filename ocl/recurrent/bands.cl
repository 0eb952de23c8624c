// The schedule for CPUs: a work-item takes its band through all STEPS, in scratch memory. See layout.cl.

#include "recurrent/layout.cl"

#define FIRST_PARAMETERS IN(float) packed
#define LAST_PARAMETERS , GLOBAL float* scratch
#define MEMORY_PITCH PITCH
// Room for a vector that starts in the last column.
#define SUMS_PITCH (BLOCKS * LANES + WIDTH)
#define DELTAS_PITCH (GATE_COLUMNS + WIDTH)

#define OPEN                                                                                    \
  const int first = GROUP_ID * BAND;                                                            \
  GLOBAL float *memories = scratch + GROUP_ID * SCRATCH, *sums = MEMORY(MEMORIES, 0, 0), \
               *step_deltas = sums + BAND * SUMS_PITCH;
#define STARTS true
#define ENDS true
#define FOR_STEPS(step) ROLLED(step, STEPS)
#define FOR_BAND(row, at) for (int index = 0; index < BAND * VECTORS(OUTPUTS); index++) AS_VECTOR(index, row, at)
#define MULTIPLY(left, pitch) multiply(sums, left, pitch, packed)
#define END_STEP
#define SUM_AT(row, start, at) load_row(sums + (row) * SUMS_PITCH + (start), at, OUTPUTS)
#define take load
#define put store
#define put_row store_row

// The weights are packed as (BLOCKS, K_SIZE, LANES), and a register tile is TILE_ROWS × TILE_VECTORS.
FUNCTION void multiply(GLOBAL float* sums, GLOBAL const float* left, int left_pitch, GLOBAL const float* packed) {
  ROLLED(block, BLOCKS) for (int top = 0; top < BAND; top += TILE_ROWS) {
    GLOBAL const float* weights = packed + block * K_SIZE * LANES;
    vec tile[TILE_ROWS][TILE_VECTORS];
    UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) tile[i][v] = 0.0f;
    ROLLED(k, K_SIZE) {
      vec weight[TILE_VECTORS];
      UNROLLED(v, TILE_VECTORS) weight[v] = load(weights + k * LANES + v * WIDTH);
      UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) tile[i][v] += left[(top + i) * left_pitch + k] * weight[v];
    }
    UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS)
      store(sums + (top + i) * SUMS_PITCH + block * LANES + v * WIDTH, tile[i][v]);
  }
}
