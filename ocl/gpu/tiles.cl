// PROBLEMS matrix products of (ROWS, DEPTH) by (DEPTH, FILTERS), tiled in local memory and registers.
//
// The file that includes this one says what the matrices are, by defining:
//   Problem set_up(problem, index, live)           the index-th problem
//   void fetch_left(problem, row, k, run)          LEFT_RUN elements, along k if LEFT_ALONG_DEPTH, else along rows
//   void fetch_right(problem, column, k, run)      likewise, with RIGHT_RUN and RIGHT_ALONG_DEPTH
//   void deliver_window(problem, epilogue, row, column, sums)   the WINDOW sums from this row down
//   IS_PADDING(row)                                optional: whether no sums are needed from this row on
//
// The fetches take unsigned indices, which are cheaper to divide.
//
// A work-group of ITEMS_DOWN × ITEMS_ACROSS work-items makes a block of the result, and each work-item a tile of
// TILE_ROWS × TILE_COLUMNS. They pass through the depth SLICE at a time, and fetch the next slice from global memory
// while they multiply this one.
//
// Where there are too few blocks to fill a GPU, the depth is cut into SPLITS of SPLIT_DEPTH. The sums then go to
// `parts`, (SPLITS, PROBLEMS, ROWS, FILTERS), and a second launch with FINISHING adds them in a fixed order.

#define OPERAND_PARAMETERS IN(float) left, IN(int) left_offsets, IN(float) right, IN(int) right_offsets
#define OPERANDS {left, right, left_offsets, right_offsets, DEPTH, 0, 0, 0}
#define PART_AT(split, index, row, column) ((((split) * PROBLEMS + (index)) * ROWS + (row)) * FILTERS + (column))

#ifndef IS_PADDING
#define IS_PADDING(row) false
#endif

#if !FINISHING

#define BLOCK_ROWS (ITEMS_DOWN * TILE_ROWS)
#define BLOCK_COLUMNS (ITEMS_ACROSS * TILE_COLUMNS)
// The pitch keeps fours aligned, and moves neighbouring k to other memory banks.
#define PITCH(outer) (CEIL_DIV(outer, 4) * 4 + 4)
#define TURNS(outer, run) CEIL_DIV((outer) * SLICE / (run), GROUP_SIZE)
#define QUAD (TILE_COLUMNS < 4 ? TILE_COLUMNS : 4)

// Where in a slice a run begins. Neighbouring work-items take runs that are neighbours in global memory.
typedef struct { int outer, k; bool exists; } Spot;

FUNCTION Spot spot_of(int turn, int outers, int run, bool along_depth) {
  const int index = turn * GROUP_SIZE + LOCAL_ID, runs = outers * SLICE / run;
  const int per_line = max(1, (along_depth ? SLICE : outers) / run);
  const int line = index / per_line, at = index % per_line * run;
  const Spot spot = {along_depth ? line : at, along_depth ? at : line, runs % GROUP_SIZE == 0 || index < runs};
  return spot;
}

// A work-item's columns are ITEMS_ACROSS apart, so that stores coalesce. In local memory they lie in fours.
FUNCTION int column_slot(int column) {
  const int nth = column / ITEMS_ACROSS;
  return (nth / QUAD * ITEMS_ACROSS + column % ITEMS_ACROSS) * QUAD + nth % QUAD;
}

FUNCTION void load_local(float* to, LOCAL const float* from, int count) {
  if (count % 4 == 0) {
    UNROLLED(i, count / 4) {
      const float4 four = ((LOCAL const float4*)from)[i];
      to[4 * i] = four.x, to[4 * i + 1] = four.y, to[4 * i + 2] = four.z, to[4 * i + 3] = four.w;
    }
  } else {
    UNROLLED(i, count) to[i] = from[i];
  }
}

typedef struct {
  float left[TURNS(BLOCK_ROWS, LEFT_RUN)][4], right[TURNS(BLOCK_COLUMNS, RIGHT_RUN)][4];
} Fetched;

#define FOR_SPOTS(spot, turn, SIDE, outers)                                       \
  UNROLLED(turn, TURNS(outers, SIDE##_RUN))                                       \
  for (Spot spot = spot_of(turn, outers, SIDE##_RUN, SIDE##_ALONG_DEPTH); spot.exists; spot.exists = false)

FUNCTION void fetch(Fetched* fetched, const Problem problem, int top, int first_column, int k, int end) {
  FOR_SPOTS(spot, turn, LEFT, BLOCK_ROWS) {
    UNROLLED(i, LEFT_RUN) fetched->left[turn][i] = 0.0f;
    if ((ROWS % BLOCK_ROWS == 0 || top + spot.outer < ROWS) && k + spot.k < end)
      fetch_left(problem, top + spot.outer, k + spot.k, fetched->left[turn]);
  }
  FOR_SPOTS(spot, turn, RIGHT, BLOCK_COLUMNS) {
    UNROLLED(i, RIGHT_RUN) fetched->right[turn][i] = 0.0f;
    if ((FILTERS % BLOCK_COLUMNS == 0 || first_column + spot.outer < FILTERS) && k + spot.k < end)
      fetch_right(problem, first_column + spot.outer, k + spot.k, fetched->right[turn]);
  }
}

FUNCTION void share(const Fetched* fetched, LOCAL float* lefts, LOCAL float* rights) {
  FOR_SPOTS(spot, turn, LEFT, BLOCK_ROWS) UNROLLED(i, LEFT_RUN) {
    const int k = spot.k + (LEFT_ALONG_DEPTH ? i : 0), row = spot.outer + (LEFT_ALONG_DEPTH ? 0 : i);
    lefts[k * PITCH(BLOCK_ROWS) + row] = fetched->left[turn][i];
  }
  FOR_SPOTS(spot, turn, RIGHT, BLOCK_COLUMNS) UNROLLED(i, RIGHT_RUN) {
    const int k = spot.k + (RIGHT_ALONG_DEPTH ? i : 0), column = spot.outer + (RIGHT_ALONG_DEPTH ? 0 : i);
    rights[k * PITCH(BLOCK_COLUMNS) + column_slot(column)] = fetched->right[turn][i];
  }
}

KERNEL tiles(OPERAND_PARAMETERS, EPILOGUE_READS, EPILOGUE_WRITES, OUT(float) parts) {
  // Two slices take turns, so one barrier per slice is enough.
  LOCAL_ARRAY float lefts[2][SLICE * PITCH(BLOCK_ROWS)];
  LOCAL_ARRAY float rights[2][SLICE * PITCH(BLOCK_COLUMNS)];
  const int across = CEIL_DIV(FILTERS, BLOCK_COLUMNS), blocks = across * CEIL_DIV(ROWS, BLOCK_ROWS);
  const int first_column = GROUP_ID % across * BLOCK_COLUMNS, top = GROUP_ID % blocks / across * BLOCK_ROWS;
  const int index = GROUP_ID / blocks % PROBLEMS, split = SPLITS == 1 ? 0 : GROUP_ID / blocks / PROBLEMS;
  const int item_y = LOCAL_ID / ITEMS_ACROSS, item_x = LOCAL_ID % ITEMS_ACROSS;
  const Problem operands = OPERANDS, problem = set_up(operands, index, live);
  const int begin = split * SPLIT_DEPTH, end = IS_PADDING(top) ? begin : min(problem.depth, begin + SPLIT_DEPTH);

  float tile[TILE_COLUMNS][TILE_ROWS];
  UNROLLED(j, TILE_COLUMNS) UNROLLED(i, TILE_ROWS) tile[j][i] = 0.0f;
  Fetched fetched;
  fetch(&fetched, problem, top, first_column, begin, end);
  ROLLED(slice, CEIL_DIV(end - begin, SLICE)) {
    share(&fetched, lefts[slice & 1], rights[slice & 1]);
    BARRIER();
    if (SPLIT_DEPTH > SLICE) fetch(&fetched, problem, top, first_column, begin + (slice + 1) * SLICE, end);
    UNROLLED(k, SLICE) {
      float column[TILE_ROWS], row[TILE_COLUMNS];
      load_local(column, lefts[slice & 1] + k * PITCH(BLOCK_ROWS) + item_y * TILE_ROWS, TILE_ROWS);
      UNROLLED(q, TILE_COLUMNS / QUAD)
        load_local(row + q * QUAD,
                   rights[slice & 1] + k * PITCH(BLOCK_COLUMNS) + (q * ITEMS_ACROSS + item_x) * QUAD, QUAD);
      UNROLLED(j, TILE_COLUMNS) UNROLLED(i, TILE_ROWS) tile[j][i] += column[i] * row[j];
    }
  }

  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  UNROLLED(w, TILE_ROWS / WINDOW) UNROLLED(j, TILE_COLUMNS) {
    const int row = top + item_y * TILE_ROWS + w * WINDOW, column = first_column + j * ITEMS_ACROSS + item_x;
    if ((ROWS % BLOCK_ROWS == 0 || row < ROWS) && (FILTERS % BLOCK_COLUMNS == 0 || column < FILTERS)) {
      if (SPLITS == 1) deliver_window(problem, epilogue, row, column, tile[j] + w * WINDOW);
      else UNROLLED(i, WINDOW) parts[PART_AT(split, index, row + i, column)] = tile[j][w * WINDOW + i];
    }
  }
}

#else

#include "products/columns.cl"

// A team adds up the parts of one window.
KERNEL tiles(IN(float) parts, EPILOGUE_READS, EPILOGUE_WRITES) {
  LOCAL_ARRAY float team_sums[WINDOW][GROUP_SIZE];
  const int window = GROUP_ID * ACROSS + LOCAL_ID % ACROSS, column = window % FILTERS;
  const int row = window / FILTERS % (ROWS / WINDOW) * WINDOW, index = window / FILTERS / (ROWS / WINDOW);
  float sums[WINDOW];
  UNROLLED(i, WINDOW) {
    float sum = 0.0f;
    if (index < PROBLEMS)
      for (int split = MEMBER; split < SPLITS; split += TEAM) sum += parts[PART_AT(split, index, row + i, column)];
    sums[i] = team_total(sum, team_sums[i]);
  }
  const Problem nothing = {0, 0, 0, 0, DEPTH, 0, 0, 0};
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  if (MEMBER == 0 && index < PROBLEMS) deliver_window(set_up(nothing, index, live), epilogue, row, column, sums);
}

#endif
