// Stacked matrix products, in register tiles. `left` is (ROWS, K_SIZE) and `right` is (K_SIZE, FILTERS), each with its
// own _START and _STEP constants, so either may be a view. See products/live.cl for the rows that are padding.
// If CLEARS, those get zeros in place of the epilogue. K_SIZE counts words: see words.cl.
//
// A task is BAND_ROWS rows by a block of BLOCK panels, each of LANES columns. Its work-item stages SLICE rows of the
// block at a time, for the second-level cache. TILE_ROWS rows of `left` then stay in the first while they meet each
// panel, in a tile of TILE_VECTORS vectors a row. Each slice is summed apart, and then added to those before it.
// With a RUN, the sums start afresh after so many slices, and the scratch's second half has those of the earlier runs.
// If PACKED, `right` is (PANELS, K_SIZE, LANES) already. It then comes from main memory, a panel a task,
// and each of a band's tiles prefetches a part of the slice that is likely to come next.
// If IN_PLACE, one tile holds all rows, so staging would gain nothing: it streams a slice's few rows where they lie.
// BY_PANELS, few tiles meet large weights. One panel is staged at a time, and its tiles prefetch the next.
// With STREAMS_RIGHT, as in the weight gradient of many samples, each tile prefetches some rows of the next slice.
// IN_PARTS, the problems are the parts of one product's WHOLE_K, of which the last is shorter. See matmul_parts.cl.
// With ANY_ROWS, the last tile may have fewer rows than it has room for. Otherwise there are at least TILE_ROWS.

#include "cpu/amx.cl"
#include "cpu/squares.cl"
#include "cpu/tasks.cl"
#include "cpu/words.cl"
#include "products/epilogue.cl"
#include "products/live.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define PANELS CEIL_DIV(FILTERS, LANES)
#define BLOCKS CEIL_DIV(PANELS, BLOCK)
// The spare line keeps the staged panels from competing for one cache set.
#define PANEL_FLOATS (SLICE * LANES + 16)
// A lower tile would be no faster, since each sum has to wait for its last step.
#define LOW_TILE_ROWS (AMX ? 16 : 8 / TILE_VECTORS)
#ifdef IN_PARTS
#define OWN_K min(K_SIZE, WHOLE_K - (int)problem * K_SIZE)
#else
#define OWN_K LIVE_K
#endif
#ifndef BY_PANELS
#define BY_PANELS 0
#endif
#ifndef RUN
#define RUN 0
#endif
#if BY_PANELS
#define FOR_TILES(t, p) ROLLED(p, panels) ROLLED(t, tiles)
#else
#define FOR_TILES(t, p) ROLLED(t, tiles) ROLLED(p, panels)
#endif
// With each step's place to look up, an unrolled loop would spill the tile.
#if RAGGED_K
#define FOR_STEPS ROLLED
#else
#define FOR_STEPS(k, count) _Pragma("unroll 4") for (int k = 0; k < (count); k++)
#endif

FUNCTION vec load_columns(GLOBAL const float* row, int at) {
  return WHOLE_PANELS || at < FILTERS ? load_row(row, at, FILTERS) : (vec)(0.0f);
}

FUNCTION void stage_block(GLOBAL float* block, GLOBAL const float* right, GLOBAL const int* live, int first_column,
                          int panels, int first, int count, int k_size) {
#if !TRANSPOSED
  ROLLED(k, count) ROLLED(p, panels) UNROLLED(v, TILE_VECTORS) {
    GLOBAL const float* row = right + K_AT(first + k) * RIGHT_K_STEP;
    store(block + p * PANEL_FLOATS + k * LANES + v * WIDTH, load_columns(row, first_column + p * LANES + v * WIDTH));
  }
#else
  // Past the last column, any column will do: those sums are dropped.
#define COLUMN(i) (right + min(first_column + p * LANES + (i), FILTERS - 1) * RIGHT_COLUMN_STEP)
#if RAGGED_K
  ROLLED(p, panels) ROLLED(k, count) ROLLED(i, LANES)
    block[p * PANEL_FLOATS + k * LANES + i] = COLUMN(i)[K_AT(first + k) * RIGHT_K_STEP];
#else
  ROLLED(p, panels) ROLLED(v, TILE_VECTORS) ROLLED(square_index, VECTORS(count)) {
    const int k = square_index * WIDTH;
    vec square[WIDTH];
    UNROLLED(i, WIDTH) square[i] = load_row(COLUMN(v * WIDTH + i), first + k, k_size);
    transpose(square);
    UNROLLED(i, WIDTH) store(block + p * PANEL_FLOATS + (k + i) * LANES + v * WIDTH, square[i]);
  }
#endif
#endif
}

#if AMX
#include "cpu/amx_rows.cl"
#else
// Of the rows from `top` on, at most `height`. Each step prefetches `ahead` floats of what is `coming`.
FUNCTION void sum_tile(GLOBAL const float* left, GLOBAL const float* panel, GLOBAL float* sums, GLOBAL const int* live,
                       GLOBAL const float* coming, int ahead, int top, int height, int first_column, int first,
                       int count, bool goes_on) {
#define FOR_ROWS(i) UNROLLED(i, TILE_ROWS) if (i < height)
  vec tile[TILE_ROWS][TILE_VECTORS];
  GLOBAL const float* rows[TILE_ROWS];
  FOR_ROWS(i) {
    rows[i] = left + (ANY_ROWS ? ROW_AT(min(top + i, ROWS - 1)) : ROW_AT(top)) * LEFT_ROW_STEP;
    rows[i] += RAGGED_K ? 0 : first * LEFT_K_STEP;
    UNROLLED(v, TILE_VECTORS) tile[i][v] = 0.0f;
  }
  FOR_STEPS(k, count) {
    const long along = (long)(RAGGED_K ? K_AT(first + k) : k) * LEFT_K_STEP;
    vec column[TILE_VECTORS];
    UNROLLED(v, TILE_VECTORS)
      column[v] = IN_PLACE ? load_columns(panel, first_column + v * WIDTH) : load(panel + v * WIDTH);
    if (PACKED) UNROLLED(line, height == TILE_ROWS && ANY_ROWS ? 1 : CEIL_DIV(LANES, 16))
      prefetch(coming + (long)k * ahead + 16 * line, 1);
    if (BY_PANELS) prefetch(coming + (long)k * RIGHT_K_STEP, 1);
    FOR_ROWS(i) {
      const float value = ANY_ROWS ? rows[i][along] : rows[0][along + i * LEFT_ROW_STEP];
      UNROLLED(v, TILE_VECTORS) tile[i][v] = multiply_add(tile[i][v], value, column[v]);
    }
    panel += IN_PLACE ? RIGHT_K_STEP : LANES;
  }
  if (goes_on)
    FOR_ROWS(i) UNROLLED(v, TILE_VECTORS) tile[i][v] = added(tile[i][v], load(sums + i * LANES + v * WIDTH));
  FOR_ROWS(i) UNROLLED(v, TILE_VECTORS) store(sums + i * LANES + v * WIDTH, tile[i][v]);
}
#endif

FUNCTION void end_run(GLOBAL float* sums, GLOBAL float* earlier, bool is_first) {
  ROLLED(i, TILE_ROWS * TILE_VECTORS) {
    const vec run = load(sums + i * WIDTH), total = is_first ? run : added(run, load(earlier + i * WIDTH));
    store(sums + i * WIDTH, total), store(earlier + i * WIDTH, total);
  }
}

// From ROWS_TO_SHARE rows for each on, the cores get as many bands each, and so keep their rows from layer to layer.
FUNCTION int rows_of_a_band(void) {
#ifdef ROWS_TO_SHARE
  const int sharers = ROWS >= ROWS_TO_SHARE * GROUP_COUNT ? GROUP_COUNT : 1;
  const int bands = sharers * CEIL_DIV(ROWS, sharers * BAND_ROWS);
  return min(BAND_ROWS, CEIL_DIV(ROWS, bands * LOW_TILE_ROWS) * LOW_TILE_ROWS);
#else
  return BAND_ROWS;
#endif
}

#define FOR_COLUMNS(v, first_column) \
  UNROLLED(v, TILE_VECTORS) if (WHOLE_PANELS || first_column + v * WIDTH < FILTERS)

KERNEL matmul(IN(float) lefts, IN(float) rights, EPILOGUE_READS,
              OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL float* block = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* all_sums = block + (PACKED || IN_PLACE ? 0 : BLOCK * PANEL_FLOATS);
  const int band_rows = rows_of_a_band(), bands = CEIL_DIV(ROWS, band_rows);
  configure_amx();
  FOR_TASKS(task, PROBLEMS * bands * BLOCKS) {
    const uint problem = PROBLEMS == 1 ? 0 : task / (BLOCKS * bands);
    const int k_size = RAGGED_PAIRS ? CEIL_DIV(live[0], 2) : OWN_K;
    const int top = task / BLOCKS % bands * band_rows, first_panel = task % BLOCKS * BLOCK;
    const int bottom = min(ROWS, top + band_rows), end = min(bottom, LIVE_ROWS);
    const int panels = PACKED ? 1 : min(BLOCK, PANELS - first_panel), tiles = CEIL_DIV(end - top, TILE_ROWS);
    const int ahead = CEIL_DIV(LANES, max(1, tiles));
    GLOBAL const float *left = lefts + LEFT_START, *right = rights + RIGHT_START;
    const Epilogue own = open_part(epilogue, top / band_rows, 0, first_panel * LANES, panels * TILE_VECTORS);
    if (top < end) ROLLED(slice, max(1, CEIL_DIV(k_size, SLICE))) {
      const int first = slice * SLICE, count = min(SLICE, k_size - first);
      const bool goes_on = RUN ? slice % max(1, RUN) : slice;
      if (!PACKED && !IN_PLACE && !BY_PANELS)
        stage_block(block, right, live, first_panel * LANES, panels, first, count, k_size);
      FOR_TILES(t, p) {
        // Unless ANY_ROWS, the last tile moves up to stay inside `left`, and delivers only its new rows.
        const int row = top + t * TILE_ROWS, start = ANY_ROWS ? row : min(row, ROWS - TILE_ROWS);
        const int first_column = (first_panel + p) * LANES;
        GLOBAL const float* panel = PACKED ? rights + first_column * K_SIZE + first * LANES : block + p * PANEL_FLOATS;
        if (IN_PLACE) panel = right + first * RIGHT_K_STEP;
        GLOBAL float* sums = all_sums + (K_SIZE > SLICE ? t * BLOCK + p : 0) * TILE_ROWS * LANES;
        const int next = first + count < k_size ? count : (first_panel + 1 < PANELS ? 1 : -first_panel) * K_SIZE - first;
        GLOBAL const float* coming = panel + next * LANES + t * SLICE * ahead;
        if (BY_PANELS) {
          if (!t) stage_block(block, right, live, first_column, 1, first, count, k_size);
          panel = block;
          coming = right + (p + 1 < panels ? first : first + count) * RIGHT_K_STEP;
          coming += (first_panel + (p + 1) % panels) * LANES + min(16 * t, LANES - 1);
        }
#ifdef STREAMS_RIGHT
        for (int k = t * CEIL_DIV(SLICE, tiles); k < min(SLICE, (t + 1) * CEIL_DIV(SLICE, tiles)); k++)
          UNROLLED(line, CEIL_DIV(LANES, 16))
            prefetch(right + (first + count + k) * RIGHT_K_STEP + first_column + 16 * line, 1);
#endif
        // Against a narrow `right`, the time goes into fetching `left`.
        if (ANY_ROWS && !RAGGED_ROWS && LEFT_K_STEP == 1 && PANELS == 1 && K_SIZE <= SLICE)
          ROLLED(line, CEIL_DIV(K_SIZE, 16)) UNROLLED(i, TILE_ROWS)
            prefetch(left + (row + 2 * TILE_ROWS + i) * LEFT_ROW_STEP + 16 * line, 1);
        if (ANY_ROWS && LOW_TILE_ROWS < TILE_ROWS && end - row <= LOW_TILE_ROWS)
          sum_tile(left, panel, sums, live, coming, ahead, start, LOW_TILE_ROWS, first_column, first, count, goes_on);
        else sum_tile(left, panel, sums, live, coming, ahead, start, TILE_ROWS, first_column, first, count, goes_on);
#if RUN
        if ((slice + 1) % RUN == 0 || first + count == k_size) end_run(sums, sums + HALF_SCRATCH, slice < RUN);
#endif
        if (first + count == k_size) FOR_COLUMNS(v, first_column) {
          Window window = open_window(own, 0, 0, first_column + v * WIDTH);
          for (int i = row - start; i < (ANY_ROWS || RAGGED_ROWS ? min(TILE_ROWS, end - start) : TILE_ROWS); i++) {
            const int pixel = (problem * ROWS + ROW_AT(start + i)) * FILTERS;
            expect(own, pixel + 2 * TILE_ROWS * FILTERS + window.at);
            consider(own, &window, true, load(sums + i * LANES + v * WIDTH), pixel);
          }
          close_window(own, window);
        }
      }
    }
    if (RAGGED_ROWS) for (int row = max(top, end); row < bottom; row++) ROLLED(p, panels) {
      const int first_column = (first_panel + p) * LANES;
#if CLEARS
#define CLEAR(type, name) store_row(name + ROW_AT(row) * FILTERS, first_column + v * WIDTH, FILTERS, 0.0f);
      FOR_COLUMNS(v, first_column) { WRITES(CLEAR) }
#else
      FOR_COLUMNS(v, first_column) deliver(epilogue, ROW_AT(row), first_column + v * WIDTH, 0.0f);
#endif
    }
  }
  release_amx();
}
