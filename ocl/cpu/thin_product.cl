// A product with a short K_SIZE and a long epilogue, such as a small batch's weight gradient with its optimizer's step.
// `left` is (K_SIZE, ROWS) and `right` is (K_SIZE, FILTERS), each with its own _START and _K_STEP.
//
// A task is BAND_ROWS rows by a block of BLOCK panels, each of LANES columns. Its work-item stages the block, and sums
// a strip of TILE_ROWS rows at a time. Between the steps of that, it delivers the strip before, row by row. So the
// epilogue streams its arrays in order, and its divisions and its waits for memory overlap the multiplications.

#include "cpu/tasks.cl"
#include "products/epilogue.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define PANELS CEIL_DIV(FILTERS, LANES)
#define BANDS CEIL_DIV(ROWS, BAND_ROWS)

FUNCTION void deliver_lanes(const Epilogue epilogue, GLOBAL const float* sums, int row, int first_column) {
#define DELIVER(v) deliver(epilogue, row, first_column + v * WIDTH, load(sums + v * WIDTH))
  if (first_column <= FILTERS - LANES) UNROLLED(v, TILE_VECTORS) DELIVER(v);
  else ROLLED(v, VECTORS(FILTERS % LANES)) DELIVER(v);
}

KERNEL thin_product(IN(float) lefts, IN(float) rights, EPILOGUE_READS,
                    OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL const float *left = lefts + LEFT_START, *right = rights + RIGHT_START;
  GLOBAL float *block = scratch + GROUP_ID * SCRATCH, *strips = block + BLOCK * K_SIZE * LANES;
  GLOBAL float* factors = strips + 2 * TILE_ROWS * BLOCK * LANES;
  int staged = -1;
  FOR_TASKS(task, CEIL_DIV(PANELS, BLOCK) * BANDS) {
    const int first_panel = task / BANDS * BLOCK, panels = min(BLOCK, PANELS - first_panel);
    const int top = task % BANDS * BAND_ROWS, bottom = min(ROWS, top + BAND_ROWS);
    if (staged != first_panel) ROLLED(p, panels) ROLLED(k, K_SIZE) UNROLLED(v, TILE_VECTORS) {
      const int at = (first_panel + p) * LANES + v * WIDTH;
      store(block + (p * K_SIZE + k) * LANES + v * WIDTH,
            at < FILTERS ? load_row(right + k * RIGHT_K_STEP, at, FILTERS) : (vec)(0.0f));
    }
    staged = first_panel;
    // The last turn only delivers.
    ROLLED(strip, CEIL_DIV(bottom - top, TILE_ROWS) + 1) {
      const int row = top + strip * TILE_ROWS, steps = row < bottom ? K_SIZE : 0;
      // Past the last row, any row will do: those sums are dropped.
      if (row + TILE_ROWS <= ROWS)
        ROLLED(k, steps) UNROLLED(i, TILE_ROWS) factors[k * TILE_ROWS + i] = left[k * LEFT_K_STEP + row + i];
      else
        ROLLED(k, steps) ROLLED(i, TILE_ROWS)
          factors[k * TILE_ROWS + i] = left[k * LEFT_K_STEP + min(row + i, ROWS - 1)];
      GLOBAL float* sums = strips + strip % 2 * TILE_ROWS * BLOCK * LANES;
      GLOBAL const float *due = strips + (1 - strip % 2) * TILE_ROWS * BLOCK * LANES, *panel = block;
      int due_row = strip ? row - TILE_ROWS : bottom, due_panel = 0;
      ROLLED(p, panels) {
        GLOBAL const float* factor = factors;
        vec tile[TILE_ROWS][TILE_VECTORS];
        UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) tile[i][v] = 0.0f;
        ROLLED(part, TILE_ROWS) {
          if (due_row < bottom) deliver_lanes(epilogue, due, due_row, (first_panel + due_panel) * LANES);
          due += LANES;
          if (++due_panel == panels) due_row++, due_panel = 0;
          ROLLED(k, (uint)(steps + part) / TILE_ROWS) {
            UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) tile[i][v] += factor[i] * load(panel + v * WIDTH);
            panel += LANES, factor += TILE_ROWS;
          }
        }
        UNROLLED(i, TILE_ROWS) UNROLLED(v, TILE_VECTORS) store(sums + (i * panels + p) * LANES + v * WIDTH, tile[i][v]);
      }
    }
  }
}
