// The weight gradient of a correlation with UP == 1: each source patch times the delta of its target pixel.
//
// The samples' bands of BAND_ROWS target rows are dealt into PARTS, which sum_parts adds up afterwards.
// A task is one block of filters and one of CHANNEL_SHARDS of the channels, of one group and part; `parts` is
// (PARTS, GROUPS, BLOCKS, KERNEL_Y, KERNEL_X, CHANNELS, LANES). Its work-item stages a STACK of bands at a time,
// and runs tiles of TILE_Y × TILE_X taps × TILE_CHANNELS × TILE_VECTORS vectors of filters over their pixels. Only
// whole images are stacked. A staged pixel takes PITCH floats.
// In words of bfloat16, a sample here is a pair of them.

#include "cpu/blocks.cl"
#include "cpu/stage.cl"
#include "cpu/tasks.cl"
#include "cpu/words.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define STAGED_PITCH (STAGED_COLUMNS * PITCH)
#define BLOCK_FLOATS (KERNEL_Y * KERNEL_X * CHANNELS * LANES)
#define CHANNEL_TILES CEIL_DIV(CHANNELS, TILE_CHANNELS)
#define FOR_TILE(i, j, c) UNROLLED(i, TILE_Y) UNROLLED(j, TILE_X) UNROLLED(c, TILE_CHANNELS)
#define IN_BLOCK(i, j, c) ((((i) * KERNEL_X + (j)) * CHANNELS + (c)) * LANES)
#define TAP_TILES (KERNEL_Y / TILE_Y * (KERNEL_X / TILE_X))

// The next stack's operands. At each pixel, a tile prefetches its share of them.
typedef struct { GLOBAL const float *source, *delta; } Coming;
#define SOURCE_SHARE CEIL_DIV(STRIDE_Y * STRIDE_X * GROUPS * CHANNELS, CHANNEL_TILES * TAP_TILES)
#define DELTA_LINES CEIL_DIV(CEIL_DIV(LANES, LINE_FLOATS), CHANNEL_TILES * TAP_TILES)

// The last tile may have more channels than are left. Its extra sums are dropped.
FUNCTION void add_to_tile(GLOBAL const float* staged, GLOBAL const float* deltas, GLOBAL float* sums, Coming coming,
                          int bands, int rows, int columns, int channels_left, int vectors) {
  vec tile[TILE_Y][TILE_X][TILE_CHANNELS][TILE_VECTORS];
  FOR_TILE(i, j, c) UNROLLED(v, TILE_VECTORS) tile[i][j][c][v] = 0.0f;
  ROLLED(band, bands) ROLLED(y, rows) {
    GLOBAL const float* source = staged + (band * STAGED_ROWS + y * STRIDE_Y) * STAGED_PITCH;
    ROLLED(x, columns) {
      vec delta[TILE_VECTORS];
      UNROLLED(v, TILE_VECTORS) delta[v] = load(deltas + v * WIDTH);
      if (PREFETCHING) {
        prefetch(coming.source, 1);
        UNROLLED(line, DELTA_LINES) prefetch(coming.delta + line * LINE_FLOATS, 1);
        coming.source += SOURCE_SHARE, coming.delta += GROUPS * FILTERS;
      }
      FOR_TILE(i, j, c) {
        const float value = source[i * DILATION_Y * STAGED_PITCH + j * DILATION_X * PITCH + c];
        FOR_OWN_VECTORS(v) tile[i][j][c][v] = multiply_add(tile[i][j][c][v], value, delta[v]);
      }
      source += STRIDE_X * PITCH;
      deltas += LANES;
    }
  }
  FOR_TILE(i, j, c) if (CHANNELS % TILE_CHANNELS == 0 || c < channels_left) FOR_OWN_VECTORS(v) {
    GLOBAL float* sum = sums + IN_BLOCK(i, j, c) + v * WIDTH;
    store(sum, load(sum) + tile[i][j][c][v]);
  }
}

KERNEL weight_gradient(IN(float) source, IN(int) source_offsets, IN(float) delta, IN(int) delta_offsets,
                       OUT(int) counter, OUT(float) parts, OUT(float) scratch) {
  const Image source_image = SOURCE, target_image = TARGET;
  GLOBAL float* deltas = scratch + GROUP_ID * SCRATCH;
  const int band_floats = BAND_ROWS * target_image.columns * LANES;
  GLOBAL float* staged = deltas + STACK * band_floats;
  const int bands = BATCH * BANDS, per_part = CEIL_DIV(bands, PARTS);
  FOR_TASKS(task, PARTS * GROUPS * BLOCKS * CHANNEL_SHARDS) {
    const int place = task / CHANNEL_SHARDS, first_tile = task % CHANNEL_SHARDS * CHANNEL_TILES / CHANNEL_SHARDS;
    const int tiles = (task % CHANNEL_SHARDS + 1) * CHANNEL_TILES / CHANNEL_SHARDS - first_tile;
    const int from = first_tile * TILE_CHANNELS;
    const int part = place / (GROUPS * BLOCKS), group = place / BLOCKS % GROUPS, block = place % BLOCKS;
    GLOBAL float* sums = parts + place * BLOCK_FLOATS;
    ROLLED(tap, KERNEL_Y * KERNEL_X)
      clear(sums + IN_BLOCK(0, tap, from), min(tiles * TILE_CHANNELS, CHANNELS - from) * LANES);
    for (int band = part * per_part, end = min(bands, band + per_part); band < end; band += STACK) {
      const int sample = band / BANDS, top = band % BANDS * BAND_ROWS, rows = min(BAND_ROWS, target_image.rows - top);
      const int stacked = STACK > 1 ? min(STACK, end - band) : 1, pixels = stacked * rows * target_image.columns;
      const Patch delta_patch = {top, 0, rows, target_image.columns, group * FILTERS, block * LANES, FILTERS, LANES};
      const Patch source_patch = {top * STRIDE_Y - PADDING_Y, -PADDING_X, STAGED_ROWS, STAGED_COLUMNS,
                                  group * CHANNELS, 0, CHANNELS, PITCH};
      ROLLED(i, stacked) stage(deltas + i * band_floats, target_image, delta, delta_offsets, sample + i, delta_patch);
      ROLLED(i, stacked)
        stage(staged + i * STAGED_ROWS * STAGED_PITCH, source_image, source, source_offsets, sample + i, source_patch);
      const int next_source = pixel_start(source_image, sample + stacked - 1, (top + rows) * STRIDE_Y, 0);
      const int next_delta = pixel_start(target_image, sample, top, pixels) + group * FILTERS + block * LANES;
      ROLLED(tile, tiles * TAP_TILES) {
        const int ky = tile % TAP_TILES / (KERNEL_X / TILE_X) * TILE_Y, kx = tile % (KERNEL_X / TILE_X) * TILE_X;
        const int c = from + tile / TAP_TILES * TILE_CHANNELS;
        const Coming coming = {source + next_source + tile * pixels * SOURCE_SHARE,
                               delta + next_delta + min(tile * DELTA_LINES * LINE_FLOATS, LANES - 1)};
        WITH_VECTORS(add_to_tile, block, staged + ky * DILATION_Y * STAGED_PITCH + kx * DILATION_X * PITCH + c, deltas,
                     sums + IN_BLOCK(ky, kx, c), coming, stacked, rows, target_image.columns, CHANNELS - c)
      }
    }
  }
}
