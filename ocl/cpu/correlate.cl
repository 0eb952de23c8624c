// Convolution, its input gradient and deconvolution, in register tiles. Correlation in
// veles_lite/compiler/products/geometry.py gives the formula and the constants.
//
// A task is a band of BAND_ROWS target rows of one sample and group, and one shard of the filters' blocks. Its
// work-item stages the source pixels, sums tiles of TILE_ROWS × TILE_COLUMNS pixels × TILE_VECTORS vectors of filters,
// and finishes them. `packed` is (GROUPS, BLOCKS, KERNEL_Y, KERNEL_X, CHANNELS, LANES).
// If it is too large for the cache, it is STREAMED: each of a block's tiles prefetches a part of the next block.
//
// With UP > 1, target pixels fall into UP phases per axis, each of which meets its own taps. A tile holds pixels
// of one phase, so no multiply is spent on the gaps between source pixels.

#include "cpu/amx.cl"
#include "cpu/blocks.cl"
#include "cpu/finish.cl"
#include "cpu/stage.cl"
#include "cpu/tasks.cl"
#include "cpu/words.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define BLOCK_FLOATS (KERNEL_Y * KERNEL_X * CHANNELS * LANES)
#define STAGED_PITCH (STAGED_COLUMNS * CHANNELS)
#define SUMS_PITCH (TILES_ACROSS * TILE_COLUMNS * UP_X * LANES)
// Where the taps of a kernel row lie side by side, they make one run.
#define RUN_TAPS (DILATION_X == 1 && UP_X == 1 ? KERNEL_X : 1)
// On AMX, the lower half of a tile is its second row of pixels, or the second half of its only one.
#define TO_LOWER(row_step, pixel_step) (TILE_ROWS == 2 ? (row_step) : AMX_ROWS * (pixel_step))

// In words, where little else takes time, taps that meet only a padding of zeros are left out: those of a whole row,
// and where a tile is as wide as the image, those of its outer pixels.
#define SKIPS_ROWS (WORDS != FLOAT_WORDS && UP_Y == 1)
#define SKIPS_COLUMNS (WORDS != FLOAT_WORDS && TILES_ACROSS == 1 && RUN_TAPS == 3 && PADDING_X > 0)

// Adds `count` taps of a run, from `first` on.
FUNCTION void add_taps(vec tile[TILE_ROWS][TILE_COLUMNS][TILE_VECTORS], GLOBAL const float* source,
                       GLOBAL const float* weights, GLOBAL const float* coming, int first, int count, bool skips,
                       int vectors) {
  const Image image = SOURCE;
  source += first * CHANNELS, weights += first * CHANNELS * LANES, coming += first * CHANNELS * WIDTH;
  ROLLED(c, count * CHANNELS) {
    vec weight[TILE_VECTORS];
    UNROLLED(v, TILE_VECTORS) weight[v] = load(weights + v * WIDTH);
    UNROLLED(i, TILE_ROWS) UNROLLED(j, TILE_COLUMNS) {
      const int column = j * STRIDE_X + first - PADDING_X;
      if (skips && (column < 0 || column >= image.columns)) continue;
      const float value = source[i * STRIDE_Y * STAGED_PITCH + j * STRIDE_X * CHANNELS];
      FOR_OWN_VECTORS(v) tile[i][j][v] = multiply_add(tile[i][j][v], value, weight[v]);
    }
    if (STREAMED) prefetch(coming, 1), coming += WIDTH;
    source++;
    weights += LANES;
  }
}

// `top` is the source row under the tile's first tap.
FUNCTION void sum_tile(GLOBAL const float* staged, GLOBAL const float* weights, GLOBAL float* sums,
                       GLOBAL const float* coming, int phase_y, int phase_x, int top, bool pads_with_zeros,
                       int vectors) {
  const Image image = SOURCE;
#if AMX
  clear_amx();
#else
  vec tile[TILE_ROWS][TILE_COLUMNS][TILE_VECTORS];
  UNROLLED(i, TILE_ROWS) UNROLLED(j, TILE_COLUMNS) UNROLLED(v, TILE_VECTORS) tile[i][j][v] = 0.0f;
#endif
  ROLLED(ky, KERNEL_Y) ROLLED(run, KERNEL_X / RUN_TAPS) {
    const int y = phase_y + ky * DILATION_Y + SHIFT_Y, x = phase_x + run * DILATION_X + SHIFT_X;
    if (y % UP_Y != 0 || x % UP_X != 0) continue;
    if (SKIPS_ROWS && pads_with_zeros && (top + y + (TILE_ROWS - 1) * STRIDE_Y < 0 || top + y >= image.rows)) continue;
    GLOBAL const float* source = staged + y / UP_Y * STAGED_PITCH + x / UP_X * CHANNELS;
    GLOBAL const float* tap = weights + (ky * KERNEL_X + run) * CHANNELS * LANES;
#if AMX
    for (int c = 0; c < RUN_TAPS * CHANNELS; c += AMX_DEPTH) {
      load_right(tap + c * LANES)
      multiply_upper(source + c, STRIDE_X * CHANNELS)
      multiply_lower(source + c + TO_LOWER(STRIDE_Y * STAGED_PITCH, STRIDE_X * CHANNELS), STRIDE_X * CHANNELS)
    }
#else
    GLOBAL const float* ahead = coming + (ky * KERNEL_X + run) * CHANNELS * WIDTH;
    if (SKIPS_COLUMNS && pads_with_zeros)
      UNROLLED(kx, KERNEL_X) add_taps(tile, source, tap, ahead, kx, 1, true, vectors);
    else add_taps(tile, source, tap, ahead, 0, RUN_TAPS, false, vectors);
#endif
  }
#if AMX
  MOVE_SUMS(AMX_STORE, sums, sums + TO_LOWER(UP_Y * SUMS_PITCH, UP_X * LANES), UP_X * LANES)
#else
  UNROLLED(i, TILE_ROWS) UNROLLED(j, TILE_COLUMNS) UNROLLED(v, TILE_VECTORS)
    store(sums + i * UP_Y * SUMS_PITCH + j * UP_X * LANES + v * WIDTH, tile[i][j][v]);
#endif
}

KERNEL correlate(IN(float) source, IN(int) source_offsets, IN(float) packed, EPILOGUE_READS,
                 OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Image source_image = SOURCE, target_image = TARGET;
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL float* sums = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* staged = sums + BAND_ROWS * SUMS_PITCH;
  const int shards = ARE_PLENTY(BATCH * GROUPS * BANDS) ? 1 : MOST_SHARDS, own_blocks = BLOCKS / shards;
  configure_amx();
  FOR_TASKS(task, BATCH * GROUPS * BANDS * shards) {
    // The groups come outermost: a pixel's groups share cache lines, which two cores mustn't write at once.
    const int band = task / shards, first_block = task % shards * own_blocks;
    const int group = GROUPS == 1 ? 0 : band / (BATCH * BANDS);
    const int sample = band / BANDS - group * BATCH, top = band % BANDS * BAND_ROWS;
    const int rows = CEIL_DIV(min(BAND_ROWS, target_image.rows - top), UP_Y);
    const Patch patch = {(top * STRIDE_Y - PADDING_Y - SHIFT_Y) / UP_Y, (-PADDING_X - SHIFT_X) / UP_X,
                         STAGED_ROWS, STAGED_COLUMNS, group * CHANNELS, 0, CHANNELS, CHANNELS};
    stage(staged, source_image, source, source_offsets, sample, patch);
    const bool pads_with_zeros = !source_image.bytes || source_offsets[sample] == 0;
    ROLLED(own_block, own_blocks) {
      const int block = first_block + own_block;
      GLOBAL const float* weights = packed + (group * BLOCKS + block) * BLOCK_FLOATS;
      GLOBAL const float* next_weights = weights + BLOCK_FLOATS;
      const Epilogue own =
          open_part(epilogue, sample * BANDS + band % BANDS, group * FILTERS, block * LANES, TILE_VECTORS);
      ROLLED(phase, UP_Y * UP_X) ROLLED(down, CEIL_DIV(rows, TILE_ROWS)) ROLLED(across, TILES_ACROSS) {
        const int y = down * TILE_ROWS, x = across * TILE_COLUMNS, phase_y = phase / UP_X, phase_x = phase % UP_X;
        if (!target_image.pool_rows) ROLLED(i, TILE_ROWS) ROLLED(j, TILE_COLUMNS) UNROLLED(v, TILE_VECTORS) {
          const int pixel = pixel_start(target_image, sample, top + (y + i) * UP_Y + phase_y, (x + j) * UP_X + phase_x);
          expect(epilogue, pixel + group * FILTERS + block * LANES + v * WIDTH);
        }
        const int part = (down * TILES_ACROSS + across) % TILE_VECTORS;
        GLOBAL const float* coming = next_weights + part * (BLOCK_FLOATS / TILE_VECTORS);
        WITH_VECTORS(sum_tile, block, staged + y * STRIDE_Y * STAGED_PITCH + x * STRIDE_X * CHANNELS, weights,
                     sums + (y * UP_Y + phase_y) * SUMS_PITCH + (x * UP_X + phase_x) * LANES, coming, phase_y, phase_x,
                     patch.top + y * STRIDE_Y, pads_with_zeros)
        // Without a pool to wait for, a tile's stores can drain while the next one is summed.
        if (!target_image.pool_rows) UNROLLED(v, TILE_VECTORS) {
          if (FILTERS % LANES != 0 && block * LANES + v * WIDTH >= FILTERS) continue;
          Window window = open_window(own, 0, group * FILTERS, block * LANES + v * WIDTH);
          ROLLED(i, TILE_ROWS) ROLLED(j, TILE_COLUMNS) {
            const int row = (y + i) * UP_Y + phase_y, column = (x + j) * UP_X + phase_x;
            if (top + row < target_image.rows && column < target_image.columns)
              consider(own, &window, true, load(sums + row * SUMS_PITCH + column * LANES + v * WIDTH),
                       pixel_start(target_image, sample, top + row, column));
          }
          close_window(own, window);
        }
      }
      if (target_image.pool_rows)
        finish(epilogue, sums, SUMS_PITCH, LANES, TILE_VECTORS, sample, top, group, block * LANES);
    }
  }
  release_amx();
}
