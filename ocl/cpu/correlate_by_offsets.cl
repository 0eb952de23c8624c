// A correlation with STRIDE == 1 whose source is pooled: the input gradient of convolution and pooling, or depooling
// and deconvolution. Each source pixel adds to a patch of the target the weights of the channels that it won.
//
// A task is a band of BAND_ROWS target rows of one sample and group. Its sums lie in scratch memory with MARGIN_TOP
// and MARGIN_LEFT and more around them, where patches may land unchecked.
// `packed` is (GROUPS, CHANNELS, KERNEL_Y, KERNEL_X, LANES).

#include "cpu/finish.cl"
#include "cpu/stage.cl"
#include "cpu/tasks.cl"
#include "cpu/winners.cl"

#define WORDS (2 * PAIRS(CHANNELS))

FUNCTION int union_of_lanes(ivec bits) {
#if WIDTH == 16
  const int8 eight = bits.lo | bits.hi;
  const int4 four = eight.lo | eight.hi;
#elif WIDTH == 8
  const int4 four = bits.lo | bits.hi;
#else
  const int4 four = bits;
#endif
  const int2 two = four.lo | four.hi;
  return two.x | two.y;
}

// For each window in a stored row, and each pixel in it: WORDS with a bit for each channel that the pixel won.
FUNCTION void mark_winners(GLOBAL float* masks, const Image image, GLOBAL const float* values,
                           GLOBAL const int* offsets, int sample, int row, int first) {
  ROLLED(column, image.stored_columns) UNROLLED(i, image.pool_rows) UNROLLED(j, image.pool_columns) {
    const int stored = stored_pixel_start(image, sample, row, column) + first;
    const int pixel = pixel_start(image, sample, row * image.pool_rows + i, column * image.pool_columns + j) + first;
    const bool inside = column * image.pool_columns + j < image.columns;
    for (int word = 0; word < WORDS; word++) {
      ivec bits = 0;
      UNROLLED(v, 32 / WIDTH) {
        const int at = 32 * word + v * WIDTH;
        if (at >= CHANNELS) continue;
        const ivec won = load_row_ints(offsets + stored, at, CHANNELS) == pixel + at + LANE_NUMBERS;
        bits |= won & (load_row(values + stored, at, CHANNELS) != 0.0f) & (ivec)(1) << (v * WIDTH + LANE_NUMBERS);
      }
      *masks++ = as_float(inside ? union_of_lanes(bits) : 0);
    }
  }
}

// The tile of a patch from tap (ky, kx) and filter `at` on.
FUNCTION void add_tile(GLOBAL float* patch, GLOBAL const float* mask, GLOBAL const float* values,
                       GLOBAL const float* weights, int ky, int kx, int at) {
  GLOBAL float* sums = patch + IN_IMAGE(-ky, -kx, at);
  vec tile[TILE_Y][TILE_X][TILE_VECTORS];
  FOR_TILE(i, j, v) tile[i][j][v] = load(sums + IN_IMAGE(-i, -j, v * WIDTH));
  ROLLED(pair, PAIRS(CHANNELS)) FOR_BITS(c, mask[2 * pair], mask[2 * pair + 1], pair) {
    GLOBAL const float* taps = weights + c * PATCH_FLOATS + IN_PATCH(ky, kx, at);
    FOR_TILE(i, j, v) tile[i][j][v] += values[c] * load(taps + IN_PATCH(i, j, v * WIDTH));
  }
  FOR_TILE(i, j, v) store(sums + IN_IMAGE(-i, -j, v * WIDTH), tile[i][j][v]);
}

KERNEL correlate_by_offsets(IN(float) source, IN(int) source_offsets, IN(float) packed, EPILOGUE_READS,
                            OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Image image = SOURCE;
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL float* sums = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* masks = sums + SUMS_ROWS * PITCH;
  FOR_TASKS(task, BATCH * GROUPS * BANDS) {
    const int sample = task / (GROUPS * BANDS), group = task / BANDS % GROUPS, top = task % BANDS * BAND_ROWS;
    // Tap ky takes source row y to target row y * UP_Y + PADDING_Y - ky * DILATION_Y.
    const int window = image.pool_rows * UP_Y, reach = top + BAND_ROWS - PADDING_Y + (KERNEL_Y - 1) * DILATION_Y;
    const int first = max(0, top - PADDING_Y) / window, end = min(image.stored_rows, CEIL_DIV(max(0, reach), window));
    GLOBAL float* corner = sums + MARGIN_TOP * PITCH + MARGIN_LEFT * LANES;
    clear(sums, SUMS_ROWS * PITCH);
    for (int row = first; row < end; row++) {
      mark_winners(masks, image, source, source_offsets, sample, row, group * CHANNELS);
      // One tile of all patches at a time, so that its weights stay in the first-level cache.
      FOR_PATCH_TILES(ky, kx, at)
        ROLLED(column, image.stored_columns) ROLLED(i, image.pool_rows) ROLLED(j, image.pool_columns) {
          const int y = row * image.pool_rows + i, x = column * image.pool_columns + j;
          add_tile(corner + (y * UP_Y + PADDING_Y - top) * PITCH + (x * UP_X + PADDING_X) * LANES,
                   masks + ((column * image.pool_rows + i) * image.pool_columns + j) * WORDS,
                   source + stored_pixel_start(image, sample, row, column) + group * CHANNELS,
                   packed + group * CHANNELS * PATCH_FLOATS, ky, kx, at);
        }
    }
    finish(epilogue, corner, PITCH, LANES, LANES / WIDTH, sample, top, group, 0);
  }
}
