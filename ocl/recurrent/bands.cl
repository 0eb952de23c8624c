// The schedule for CPUs: a work-item takes a band through all STEPS, in scratch memory. See layout.cl.
// Bands are as tall as they can be while each work-item gets equally many. This one has `rows` samples.

#include "recurrent/layout.cl"

#define FIRST_PARAMETERS IN(float) packed
#define LAST_PARAMETERS , GLOBAL float* scratch
#define MEMORY_PITCH (VECTORS(OUTPUTS) * WIDTH)
// Room for a vector that starts in the last column.
#define SUMS_PITCH (BLOCKS * LANES + WIDTH)
#define DELTAS_PITCH (GATE_COLUMNS + WIDTH)

// The work-items of one direction. See both_ways.cl.
#define SHARERS (GROUP_COUNT / WAYS)

#define OPEN                                                                             \
  const int band = CEIL_DIV(BATCH, CEIL_DIV(BATCH, BAND * SHARERS) * SHARERS);           \
  GLOBAL float *memories = scratch + GROUP_ID * SCRATCH, *sums = MEMORY(MEMORIES, 0, 0), \
               *step_deltas = sums + BAND * SUMS_PITCH;
#define FOR_BANDS \
  for (int first = GROUP_ID / WAYS * band, rows; (rows = min(band, BATCH - first)) > 0; first += SHARERS * band)
#define STARTS true
#define ENDS true
#define FOR_STEPS(step) ROLLED(step, STEPS)
#define FOR_BAND(row, at) for (int index = 0; index < rows * VECTORS(OUTPUTS); index++) AS_VECTOR(index, row, at)
#define MULTIPLY(left, pitch) multiply(sums, left, pitch, packed, rows)
#define END_STEP
#define EXPECT(address) prefetch(address, 1)
#define SUM_AT(row, start, at) load_row(sums + (row) * SUMS_PITCH + (start), at, OUTPUTS)
#define take load
#define put store
#define put_row store_row

// A register tile is `height` × `vectors`, at most 4 × TILE_VECTORS. It goes on with the sums from `first` on.
FUNCTION void multiply_tile(GLOBAL float* sums, GLOBAL const float* left, int left_pitch, GLOBAL const float* weights,
                            int height, int vectors, int first) {
#define FOR_ROWS(i) UNROLLED(i, 4) if (i < height)
#define FOR_VECTORS(v) UNROLLED(v, TILE_VECTORS) if (v < vectors)
  vec tile[4][TILE_VECTORS];
  FOR_ROWS(i) FOR_VECTORS(v) tile[i][v] = 0.0f;
  if (first) FOR_ROWS(i) FOR_VECTORS(v) tile[i][v] = load(sums + i * SUMS_PITCH + v * WIDTH);
  _Pragma("unroll 2") for (long k = first; k < min(K_SIZE, first + SLICE); k++) {
    vec weight[TILE_VECTORS];
    FOR_VECTORS(v) weight[v] = load(weights + k * LANES + v * WIDTH);
    FOR_ROWS(i) FOR_VECTORS(v) tile[i][v] += left[i * left_pitch + k] * weight[v];
  }
  FOR_ROWS(i) FOR_VECTORS(v) store(sums + i * SUMS_PITCH + v * WIDTH, tile[i][v]);
}

// A SLICE of the block's rows stays in the cache for all tiles.
FUNCTION void multiply_block(GLOBAL float* sums, GLOBAL const float* left, int left_pitch, GLOBAL const float* weights,
                             int rows, int vectors) {
#define TILE(height) \
  multiply_tile(sums + top * SUMS_PITCH, left + top * left_pitch, left_pitch, weights, height, vectors, slice * SLICE)
  ROLLED(slice, CEIL_DIV(K_SIZE, SLICE)) {
    int top = 0;
    for (; top + 4 <= rows; top += 4) TILE(4);
    if (rows - top == 3) TILE(3);
    if (rows - top == 2) TILE(2);
    if (rows - top == 1) TILE(1);
  }
}

// The weights are packed as (BLOCKS, K_SIZE, LANES). Of the last block, only the vectors with columns count.
FUNCTION void multiply(GLOBAL float* sums, GLOBAL const float* left, int left_pitch, GLOBAL const float* packed,
                       int rows) {
#define BLOCK(block, vectors) \
  multiply_block(sums + (block) * LANES, left, left_pitch, packed + (block) * K_SIZE * LANES, rows, vectors)
  ROLLED(block, VECTORS(COLUMNS) / TILE_VECTORS) BLOCK(block, TILE_VECTORS);
  if (VECTORS(COLUMNS) % TILE_VECTORS) BLOCK(BLOCKS - 1, VECTORS(COLUMNS) % TILE_VECTORS);
}
