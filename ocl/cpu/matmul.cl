// A stack of matrix products, in register tiles. `left` is (ROWS, DEPTH) and `right` is (DEPTH, FILTERS), each with its
// own _START and _STEP constants, so either may be a view. See products/live.cl for the rows that are padding.
//
// A task is BAND_ROWS rows by one panel of LANES columns. Its work-item stages SLICE rows of the panel at a time,
// and runs tiles of TILE_ROWS × TILE_VECTORS vectors over them. Each sum runs through the depth in order.
// If PACKED, `right` is (PANELS, DEPTH, LANES) already.

#include "cpu/squares.cl"
#include "cpu/tasks.cl"
#include "products/epilogue.cl"
#include "products/live.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define PANELS CEIL_DIV(FILTERS, LANES)
#define BANDS CEIL_DIV(ROWS, BAND_ROWS)

FUNCTION void stage_panel(GLOBAL float* panel, GLOBAL const float* right, GLOBAL const int* live, int first_column,
                          int first, int count) {
#if RIGHT_COLUMN_STEP == 1
  ROLLED(k, count) UNROLLED(v, TILE_VECTORS) {
    const int at = first_column + v * WIDTH;
    GLOBAL const float* row = right + K_AT(first + k) * RIGHT_DEPTH_STEP;
    const bool inside = FILTERS % LANES == 0 || at < FILTERS;
    store(panel + k * LANES + v * WIDTH, inside ? load_row(row, at, FILTERS) : (vec)(0.0f));
  }
#elif RAGGED_DEPTH
  ROLLED(k, count) ROLLED(i, LANES)
    panel[k * LANES + i] = right[K_AT(first + k) * RIGHT_DEPTH_STEP + min(first_column + i, FILTERS - 1) * RIGHT_COLUMN_STEP];
#else
  ROLLED(v, TILE_VECTORS) ROLLED(square_index, VECTORS(count)) {
    const int k = square_index * WIDTH;
    vec square[WIDTH];
    // Past the last column, any column will do: those sums are dropped.
    UNROLLED(i, WIDTH) square[i] =
        load_row(right + min(first_column + v * WIDTH + i, FILTERS - 1) * RIGHT_COLUMN_STEP, first + k, DEPTH);
    transpose(square);
    UNROLLED(i, WIDTH) store(panel + (k + i) * LANES + v * WIDTH, square[i]);
  }
#endif
}

FUNCTION void sum_tile(GLOBAL const float* left, GLOBAL const float* panel, GLOBAL float* sums, GLOBAL const int* live,
                       int top, int first, int count) {
  vec tile[TILE_ROWS][TILE_VECTORS];
  GLOBAL const float* rows[TILE_ROWS];
  UNROLLED(i, TILE_ROWS) {
    rows[i] = left + (RAGGED_ROWS ? ROW_AT(top + i) : top) * LEFT_ROW_STEP + (RAGGED_DEPTH ? 0 : first * LEFT_DEPTH_STEP);
    UNROLLED(v, TILE_VECTORS) tile[i][v] = 0.0f;
  }
  if (first) UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) tile[i][v] = load(sums + i * LANES + v * WIDTH);
  ROLLED(k, count) {
    const long along = (long)(RAGGED_DEPTH ? K_AT(first + k) : k) * LEFT_DEPTH_STEP;
    vec column[TILE_VECTORS];
    UNROLLED(v, TILE_VECTORS) column[v] = load(panel + v * WIDTH);
    UNROLLED(i, TILE_ROWS) {
      const float value = RAGGED_ROWS ? rows[i][along] : rows[0][along + i * LEFT_ROW_STEP];
      UNROLLED(v, TILE_VECTORS) tile[i][v] += value * column[v];
    }
    panel += LANES;
  }
  UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) store(sums + i * LANES + v * WIDTH, tile[i][v]);
}

#define FOR_COLUMNS(v, first_column) \
  UNROLLED(v, TILE_VECTORS) if (FILTERS % LANES == 0 || first_column + v * WIDTH < FILTERS)

KERNEL matmul(IN(float) lefts, IN(float) rights, EPILOGUE_READS,
              OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL float* staged = scratch + GROUP_ID * SCRATCH;
  const int depth = LIVE_DEPTH;
  FOR_TASKS(task) {
    const uint problem = PROBLEMS == 1 ? 0 : task / (PANELS * BANDS);
    const int top = task / PANELS % BANDS * BAND_ROWS, first_column = task % PANELS * LANES;
    const int bottom = min(ROWS, top + BAND_ROWS), end = min(bottom, LIVE_ROWS);
    GLOBAL const float *left = lefts + LEFT_START, *right = rights + RIGHT_START;
    if (top < end) ROLLED(slice, max(1, CEIL_DIV(depth, SLICE))) {
      const int first = slice * SLICE, count = min(SLICE, depth - first);
      if (!PACKED) stage_panel(staged, right, live, first_column, first, count);
      GLOBAL const float* panel = PACKED ? rights + first_column * DEPTH + first * LANES : staged;
      for (int row = top; row < end; row += TILE_ROWS) {
        // The last tile moves up to stay inside `left`, and delivers only its new rows.
        const int start = min(row, ROWS - TILE_ROWS);
        GLOBAL float* sums = staged + (SLICE + (DEPTH > SLICE ? row - top : 0)) * LANES;
        sum_tile(left, panel, sums, live, start, first, count);
        if (first + count == depth)
          for (int i = row - start; i < (RAGGED_ROWS ? min(TILE_ROWS, end - start) : TILE_ROWS); i++)
            FOR_COLUMNS(v, first_column)
              deliver(epilogue, problem * ROWS + ROW_AT(start + i), first_column + v * WIDTH, load(sums + i * LANES + v * WIDTH));
      }
    }
    if (RAGGED_ROWS) for (int row = max(top, end); row < bottom; row++)
      FOR_COLUMNS(v, first_column) deliver(epilogue, ROW_AT(row), first_column + v * WIDTH, 0.0f);
  }
}
