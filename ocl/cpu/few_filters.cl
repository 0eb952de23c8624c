// A correlation with UP == 1 and too few filters to fill a vector, such as the last layer of a decoder.
// The channels take the lanes instead, and are added across at the end.
//
// A task is a band of BAND_ROWS target rows of one sample and group. A tile is TILE_COLUMNS pixels with all their
// filters, at most WIDTH sums. `packed` is (GROUPS, KERNEL_Y, KERNEL_X, FILTERS, PADDED_CHANNELS).

#include "cpu/finish.cl"
#include "cpu/squares.cl"
#include "cpu/stage.cl"
#include "cpu/tasks.cl"

#define PADDED_CHANNELS (VECTORS(CHANNELS) * WIDTH)
#define SUMS_PITCH (TILES_ACROSS * TILE_COLUMNS * FILTERS)

FUNCTION vec sum_tile(GLOBAL const float* staged, GLOBAL const float* weights) {
  vec tile[WIDTH];
  UNROLLED(i, WIDTH) tile[i] = 0.0f;
  ROLLED(ky, KERNEL_Y) ROLLED(kx, KERNEL_X) ROLLED(v, PADDED_CHANNELS / WIDTH) {
    GLOBAL const float* source =
        staged + (ky * DILATION_Y * STAGED_COLUMNS + kx * DILATION_X) * PADDED_CHANNELS + v * WIDTH;
    GLOBAL const float* tap = weights + (ky * KERNEL_X + kx) * FILTERS * PADDED_CHANNELS + v * WIDTH;
    UNROLLED(j, TILE_COLUMNS) UNROLLED(f, FILTERS)
      tile[j * FILTERS + f] += load(source + j * STRIDE_X * PADDED_CHANNELS) * load(tap + f * PADDED_CHANNELS);
  }
  return sums_of_rows(tile);
}

KERNEL few_filters(IN(float) source, IN(int) source_offsets, IN(float) packed, EPILOGUE_READS,
                   OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Image source_image = SOURCE, target_image = TARGET;
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL float* staged = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* sums = staged + STAGED_ROWS * STAGED_COLUMNS * PADDED_CHANNELS;
  FOR_TASKS(task, BATCH * GROUPS * BANDS) {
    const int sample = task / (GROUPS * BANDS), group = task / BANDS % GROUPS, top = task % BANDS * BAND_ROWS;
    const Patch patch = {top * STRIDE_Y - PADDING_Y, -PADDING_X, STAGED_ROWS, STAGED_COLUMNS, group * CHANNELS, 0,
                         CHANNELS, PADDED_CHANNELS};
    stage(staged, source_image, source, source_offsets, sample, patch);
    // Each store runs over into the next tile's place, which is written afterwards.
    ROLLED(y, min(BAND_ROWS, target_image.rows - top)) ROLLED(across, TILES_ACROSS) {
      const int x = across * TILE_COLUMNS;
      const vec tile = sum_tile(staged + (y * STRIDE_Y * STAGED_COLUMNS + x * STRIDE_X) * PADDED_CHANNELS,
                                packed + group * KERNEL_Y * KERNEL_X * FILTERS * PADDED_CHANNELS);
      store(sums + y * SUMS_PITCH + x * FILTERS, tile);
    }
    finish(epilogue, sums, SUMS_PITCH, FILTERS, 1, sample, top, group, 0);
  }
}
