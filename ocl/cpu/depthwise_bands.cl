// A depthwise convolution with constant weights, and perhaps the 1×1 convolution that EXPANDS its source from CHANNELS
// to FILTERS, so that the wide image between the two never leaves the cache.
//
// A task is a band of BAND_ROWS target rows of one sample, and one panel of LANES channels. Its work-item keeps the
// source rows under one target row in a ring, (RING_ROWS, TILE_VECTORS, RING_COLUMNS, WIDTH), with zeros at their ends.
// It makes each once: by copying, or in tiles of TILE_PIXELS pixels, whose sums go through the producer's statements.
// `expansion` is (PANELS, CHANNELS, LANES), and `taps` is (PANELS, KERNEL_Y, KERNEL_X, LANES).
// The epilogue's totals have a part for each target row and sample, so they don't depend on the bands.

#include "cpu/tasks.cl"
#include "products/epilogue.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define PANELS CEIL_DIV(FILTERS, LANES)
#define BANDS CEIL_DIV(TARGET_ROWS, BAND_ROWS)
#define STRETCHES CEIL_DIV(TARGET_COLUMNS, TILE_COLUMNS)
#define PANEL_TAPS (KERNEL_Y * KERNEL_X * LANES)
#define IN_RING(y, v, x) (ring + (((uint)(y) % RING_ROWS * TILE_VECTORS + (v)) * RING_COLUMNS + (x)) * WIDTH)
#define IS_IN_USE(at) (FILTERS % LANES == 0 || (at) < FILTERS)
// The last tile of a row moves left to stay inside it.
#define TILE_START(tile) min((tile) * TILE_PIXELS, SOURCE_COLUMNS - TILE_PIXELS)

// Each step prefetches a vector of what is `coming`.
FUNCTION void sum_tile(vec tile[TILE_PIXELS][TILE_VECTORS], GLOBAL const float* pixels, GLOBAL const float* panel,
                       GLOBAL const float* coming) {
  UNROLLED(i, TILE_PIXELS) UNROLLED(v, TILE_VECTORS) tile[i][v] = 0.0f;
  _Pragma("unroll 2") for (long c = 0; c < CHANNELS; c++) {
    vec weight[TILE_VECTORS];
    UNROLLED(v, TILE_VECTORS) weight[v] = load(panel + c * LANES + v * WIDTH);
    prefetch(coming + c * WIDTH, 1);
    UNROLLED(i, TILE_PIXELS) UNROLLED(v, TILE_VECTORS) tile[i][v] += pixels[i * CHANNELS + c] * weight[v];
  }
}

// Adds a kernel row to TILE_COLUMNS neighbouring sums. Each pixel is loaded once, for all the taps that meet it.
FUNCTION void add_kernel_row(vec sums[TILE_COLUMNS], GLOBAL const float* row, GLOBAL const float* taps) {
  vec weight[KERNEL_X];
  UNROLLED(kx, KERNEL_X) weight[kx] = load(taps + kx * LANES);
  UNROLLED(x, (TILE_COLUMNS - 1) * STRIDE_X + (KERNEL_X - 1) * DILATION_X + 1) UNROLLED(kx, KERNEL_X) {
    const int start = x - kx * DILATION_X;
    if (start >= 0 && start % STRIDE_X == 0 && start / STRIDE_X < TILE_COLUMNS)
      sums[start / STRIDE_X] += weight[kx] * load(row + x * WIDTH);
  }
}

KERNEL depthwise_bands(IN(float) source, IN(float) expansion, IN(float) taps, PRODUCER_READS(READ_PARAMETER)
                       EPILOGUE_READS, OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL float* ring = scratch + GROUP_ID * SCRATCH;
  PRODUCER_PROLOGUE
  FOR_TASKS(task, BATCH * BANDS * PANELS) {
    ROLLED(y, RING_ROWS) UNROLLED(v, TILE_VECTORS) UNROLLED(x, RING_COLUMNS - SOURCE_COLUMNS)
      store(IN_RING(y, v, x < PADDING_X ? x : x + SOURCE_COLUMNS), 0.0f);
    const int panel = task % PANELS, next_panel = (task + 1) % PANELS, sample = task / (PANELS * BANDS);
    const int top = task / PANELS % BANDS * BAND_ROWS, first_row = max(0, top * STRIDE_Y - PADDING_Y);
    int row = first_row;
    for (int y = top; y < min(TARGET_ROWS, top + BAND_ROWS); y++) {
      const int highest = y * STRIDE_Y - PADDING_Y;
      for (row = max(row, highest); row < min(SOURCE_ROWS, highest + RING_ROWS); row++) {
        const int first_pixel = (sample * SOURCE_ROWS + row) * SOURCE_COLUMNS;
#if EXPANDS
        // The first rows prefetch the next task's panel between them.
        const int coming = next_panel * TILE_VECTORS + min(row - first_row, TILE_VECTORS - 1);
        ROLLED(t, CEIL_DIV(SOURCE_COLUMNS, TILE_PIXELS)) {
          vec tile[TILE_PIXELS][TILE_VECTORS];
          sum_tile(tile, source + (first_pixel + TILE_START(t)) * CHANNELS, expansion + panel * CHANNELS * LANES,
                   expansion + coming * CHANNELS * WIDTH);
          UNROLLED(i, TILE_PIXELS) UNROLLED(v, TILE_VECTORS) if (IS_IN_USE(panel * LANES + v * WIDTH)) {
            const uint start = (first_pixel + TILE_START(t) + i) * FILTERS;
            const int at = panel * LANES + v * WIDTH;
            const vec sum = tile[i][v];
            PRODUCER_STATEMENTS
            store(IN_RING(row, v, PADDING_X) + (TILE_START(t) + i) * WIDTH, PRODUCED);
          }
        }
#else
        ROLLED(x, SOURCE_COLUMNS) UNROLLED(v, TILE_VECTORS) if (IS_IN_USE(panel * LANES + v * WIDTH))
          store(IN_RING(row, v, PADDING_X) + x * WIDTH,
                load_row(source + (first_pixel + x) * FILTERS, panel * LANES + v * WIDTH, FILTERS));
#endif
      }
      if (y - top < KERNEL_Y) UNROLLED(line, CEIL_DIV(KERNEL_X * LANES, 16))
        prefetch(taps + next_panel * PANEL_TAPS + (y - top) * KERNEL_X * LANES + 16 * line, 1);
      const Epilogue own = open_part(epilogue, y * BATCH + sample, 0, panel * LANES, TILE_VECTORS);
      ROLLED(stretch, STRETCHES) ROLLED(v, TILE_VECTORS) if (IS_IN_USE(panel * LANES + v * WIDTH)) {
        const int x = stretch * TILE_COLUMNS, at = panel * LANES + v * WIDTH;
        vec sums[TILE_COLUMNS];
        UNROLLED(j, TILE_COLUMNS) sums[j] = 0.0f;
        ROLLED(ky, KERNEL_Y) {
          const int under = highest + ky * DILATION_Y;
          if (under >= 0 && under < SOURCE_ROWS)
            add_kernel_row(sums, IN_RING(under, v, x * STRIDE_X),
                           taps + panel * PANEL_TAPS + ky * KERNEL_X * LANES + v * WIDTH);
        }
        if (!EXPANDS) UNROLLED(i, STRIDE_Y) UNROLLED(j, TILE_COLUMNS * STRIDE_X) {
          const int next_row = sample * SOURCE_ROWS + highest + RING_ROWS + i;
          prefetch(source + (next_row * SOURCE_COLUMNS + x * STRIDE_X + j) * FILTERS + at, 1);
        }
        const int pixel = (sample * TARGET_ROWS + y) * TARGET_COLUMNS + x;
        UNROLLED(j, TILE_COLUMNS) if (TARGET_COLUMNS % TILE_COLUMNS == 0 || x + j < TARGET_COLUMNS) {
          expect(own, (pixel + j + TARGET_COLUMNS) * FILTERS + at);
          deliver(own, pixel + j, at, sums[j]);
        }
      }
    }
  }
}
