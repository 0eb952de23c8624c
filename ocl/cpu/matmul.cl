// A stack of matrix products, in register tiles. `left` is (ROWS, DEPTH) and `right` is (DEPTH, FILTERS), each with its
// own _START and _STEP constants, so either may be a view. With DEPTH_PER_SAMPLE, only live samples are summed.
//
// A task is BAND_ROWS rows by one panel of LANES columns. Its work-item stages SLICE rows of the panel at a time,
// and runs tiles of TILE_ROWS × TILE_VECTORS vectors over them. Each sum runs through the depth in order.

#include "cpu/squares.cl"
#include "cpu/tasks.cl"
#include "products/epilogue.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define PANELS CEIL_DIV(FILTERS, LANES)
#define BANDS CEIL_DIV(ROWS, BAND_ROWS)

FUNCTION void stage_panel(GLOBAL float* panel, GLOBAL const float* right, int first_column, int first, int count) {
#if RIGHT_COLUMN_STEP == 1
  ROLLED(k, count) UNROLLED(v, TILE_VECTORS) {
    const int at = first_column + v * WIDTH;
    GLOBAL const float* row = right + (first + k) * RIGHT_DEPTH_STEP;
    const bool inside = FILTERS % LANES == 0 || at < FILTERS;
    store(panel + k * LANES + v * WIDTH, inside ? load_row(row, at, FILTERS) : (vec)(0.0f));
  }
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

FUNCTION void sum_tile(GLOBAL const float* left, GLOBAL const float* panel, GLOBAL float* sums, int count,
                       bool resume) {
  vec tile[TILE_ROWS][TILE_VECTORS];
  UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) tile[i][v] = 0.0f;
  if (resume) UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) tile[i][v] = load(sums + i * LANES + v * WIDTH);
  ROLLED(k, count) {
    vec column[TILE_VECTORS];
    UNROLLED(v, TILE_VECTORS) column[v] = load(panel + v * WIDTH);
    UNROLLED(i, TILE_ROWS) {
      const float value = left[i * LEFT_ROW_STEP];
      UNROLLED(v, TILE_VECTORS) tile[i][v] += value * column[v];
    }
    left += LEFT_DEPTH_STEP;
    panel += LANES;
  }
  UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) store(sums + i * LANES + v * WIDTH, tile[i][v]);
}

KERNEL matmul(IN(float) lefts, IN(float) rights, EPILOGUE_READS,
              OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL float* panel = scratch + GROUP_ID * SCRATCH;
  const int depth = DEPTH_PER_SAMPLE ? live[0] * DEPTH_PER_SAMPLE : DEPTH;
  FOR_TASKS(task) {
    const uint problem = PROBLEMS == 1 ? 0 : task / (PANELS * BANDS);
    const int top = task / PANELS % BANDS * BAND_ROWS, first_column = task % PANELS * LANES;
    GLOBAL const float *left = lefts + LEFT_START, *right = rights + RIGHT_START;
    ROLLED(slice, max(1, CEIL_DIV(depth, SLICE))) {
      const int first = slice * SLICE, count = min(SLICE, depth - first);
      stage_panel(panel, right, first_column, first, count);
      for (int row = top; row < min(ROWS, top + BAND_ROWS); row += TILE_ROWS) {
        // The last tile moves up to stay inside `left`, and delivers only its new rows.
        const int start = min(row, ROWS - TILE_ROWS);
        GLOBAL float* sums = panel + (SLICE + (DEPTH > SLICE ? row - top : 0)) * LANES;
        sum_tile(left + start * LEFT_ROW_STEP + first * LEFT_DEPTH_STEP, panel, sums, count, slice > 0);
        if (first + count == depth)
          for (int i = row - start; i < TILE_ROWS; i++) UNROLLED(v, TILE_VECTORS)
            if (FILTERS % LANES == 0 || first_column + v * WIDTH < FILTERS)
              deliver(epilogue, problem * ROWS + start + i, first_column + v * WIDTH, load(sums + i * LANES + v * WIDTH));
      }
    }
  }
}
