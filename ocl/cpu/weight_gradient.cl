// The weight gradient of a correlation with UP == 1: each source patch times the delta of its target pixel.
//
// The samples' bands of BAND_ROWS target rows are dealt into PARTS, which sum_parts adds up afterwards.
// A task is one block of filters and one of CHANNEL_SHARDS of the channels, of one group and part; `parts` is
// (PARTS, GROUPS, BLOCKS, KERNEL_Y, KERNEL_X, CHANNELS, LANES). Its work-item stages one band after another, and
// runs tiles of TILE_Y × TILE_X taps × TILE_CHANNELS × TILE_VECTORS vectors of filters over the band's pixels.
// In words of bfloat16, a sample here is a pair of them.

#include "cpu/stage.cl"
#include "cpu/tasks.cl"
#include "cpu/words.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define STAGED_PITCH (STAGED_COLUMNS * CHANNELS)
#define BLOCK_FLOATS (KERNEL_Y * KERNEL_X * CHANNELS * LANES)
#define CHANNEL_TILES CEIL_DIV(CHANNELS, TILE_CHANNELS)
#define FOR_TILE(i, j, c) UNROLLED(i, TILE_Y) UNROLLED(j, TILE_X) UNROLLED(c, TILE_CHANNELS)
#define IN_BLOCK(i, j, c) ((((i) * KERNEL_X + (j)) * CHANNELS + (c)) * LANES)

// The last tile may have more channels than are left. Its extra sums are dropped.
FUNCTION void add_to_tile(GLOBAL const float* staged, GLOBAL const float* deltas, GLOBAL float* sums,
                          int rows, int columns, int channels_left) {
  vec tile[TILE_Y][TILE_X][TILE_CHANNELS][TILE_VECTORS];
  FOR_TILE(i, j, c) UNROLLED(v, TILE_VECTORS) tile[i][j][c][v] = 0.0f;
  ROLLED(y, rows) {
    GLOBAL const float* source = staged + y * STRIDE_Y * STAGED_PITCH;
    ROLLED(x, columns) {
      vec delta[TILE_VECTORS];
      UNROLLED(v, TILE_VECTORS) delta[v] = load(deltas + v * WIDTH);
      FOR_TILE(i, j, c) {
        const float value = source[i * DILATION_Y * STAGED_PITCH + j * DILATION_X * CHANNELS + c];
        UNROLLED(v, TILE_VECTORS) tile[i][j][c][v] = multiply_add(tile[i][j][c][v], value, delta[v]);
      }
      source += STRIDE_X * CHANNELS;
      deltas += LANES;
    }
  }
  FOR_TILE(i, j, c) if (CHANNELS % TILE_CHANNELS == 0 || c < channels_left) UNROLLED(v, TILE_VECTORS) {
    GLOBAL float* sum = sums + IN_BLOCK(i, j, c) + v * WIDTH;
    store(sum, load(sum) + tile[i][j][c][v]);
  }
}

KERNEL weight_gradient(IN(float) source, IN(int) source_offsets, IN(float) delta, IN(int) delta_offsets,
                       OUT(int) counter, OUT(float) parts, OUT(float) scratch) {
  const Image source_image = SOURCE, target_image = TARGET;
  GLOBAL float* deltas = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* staged = deltas + BAND_ROWS * target_image.columns * LANES;
  const int bands = BATCH * BANDS, per_part = CEIL_DIV(bands, PARTS);
  FOR_TASKS(task, PARTS * GROUPS * BLOCKS * CHANNEL_SHARDS) {
    const int place = task / CHANNEL_SHARDS, first_tile = task % CHANNEL_SHARDS * CHANNEL_TILES / CHANNEL_SHARDS;
    const int tiles = (task % CHANNEL_SHARDS + 1) * CHANNEL_TILES / CHANNEL_SHARDS - first_tile;
    const int from = first_tile * TILE_CHANNELS;
    const int part = place / (GROUPS * BLOCKS), group = place / BLOCKS % GROUPS, block = place % BLOCKS;
    GLOBAL float* sums = parts + place * BLOCK_FLOATS;
    ROLLED(tap, KERNEL_Y * KERNEL_X)
      clear(sums + IN_BLOCK(0, tap, from), min(tiles * TILE_CHANNELS, CHANNELS - from) * LANES);
    for (int band = part * per_part; band < min(bands, (part + 1) * per_part); band++) {
      const int sample = band / BANDS, top = band % BANDS * BAND_ROWS, rows = min(BAND_ROWS, target_image.rows - top);
      const Patch delta_patch = {top, 0, rows, target_image.columns, group * FILTERS, block * LANES, FILTERS, LANES};
      const Patch source_patch = {top * STRIDE_Y - PADDING_Y, -PADDING_X, STAGED_ROWS, STAGED_COLUMNS,
                                  group * CHANNELS, 0, CHANNELS, CHANNELS};
      stage(deltas, target_image, delta, delta_offsets, sample, delta_patch);
      stage(staged, source_image, source, source_offsets, sample, source_patch);
      ROLLED(channel_tile, tiles) ROLLED(down, KERNEL_Y / TILE_Y)
        ROLLED(across, KERNEL_X / TILE_X) {
          const int ky = down * TILE_Y, kx = across * TILE_X, c = from + channel_tile * TILE_CHANNELS;
          add_to_tile(staged + ky * DILATION_Y * STAGED_PITCH + kx * DILATION_X * CHANNELS + c, deltas,
                      sums + IN_BLOCK(ky, kx, c), rows, target_image.columns, CHANNELS - c);
        }
    }
  }
}
