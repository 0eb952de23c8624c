// The products of gpu/operands.cl, tiled in local memory and registers. gpu/tensor_tiles.cuh may take its place.
//
// A work-group of ITEMS_DOWN × ITEMS_ACROSS work-items makes a block of the result, and each work-item a tile of
// TILE_ROWS × TILE_COLUMNS. They go along K in slices of SLICE, and fetch the next slice from global memory
// while they multiply this one, as register_tiles.cl says.
//
// Where there are too few blocks to fill a GPU, K is cut into SPLITS of SPLIT_K. The sums then go to
// `parts`, (SPLITS, PROBLEMS, ROWS, FILTERS), and a second launch with FINISHING adds them in a fixed order.

#if !FINISHING && !ON_TENSOR_CORES

#define TURNS(outer, run) CEIL_DIV((outer) * SLICE / (run), GROUP_SIZE)
#define STRIP (SLICE % 8 ? 4 : 8)

// Where in a slice a run begins. Neighbouring work-items take runs that are neighbours in global memory: along K, a
// STRIP at a time, which is a whole sector there and meets no bank twice here.
typedef struct { int outer, k; bool exists; } Spot;

FUNCTION Spot spot_of(int turn, int outers, int run, bool along_k) {
  const uint index = turn * GROUP_SIZE + LOCAL_ID, runs = outers * SLICE / run;
  const uint per_line = max(1, (along_k ? STRIP : outers) / run), line = index / per_line;
  const uint at = index % per_line * run;
  const Spot spot = {(int)(along_k ? line % outers : at), (int)(along_k ? line / outers * STRIP + at : line),
                     runs % GROUP_SIZE == 0 || index < runs};
  return spot;
}

typedef struct {
  float left[TURNS(BLOCK_ROWS, LEFT_RUN)][4], right[TURNS(BLOCK_COLUMNS, RIGHT_RUN)][4];
} Fetched;

#define FOR_SPOTS(spot, turn, SIDE, outers)                                       \
  UNROLLED(turn, TURNS(outers, SIDE##_RUN))                                       \
  for (Spot spot = spot_of(turn, outers, SIDE##_RUN, SIDE##_ALONG_K); spot.exists; spot.exists = false)

FUNCTION void fetch(Fetched* fetched, const Problem problem, int top, int first_column, int k, int end) {
  FOR_SPOTS(spot, turn, LEFT, BLOCK_ROWS) {
    UNROLLED(i, LEFT_RUN) fetched->left[turn][i] = 0.0f;
    if ((ROWS % BLOCK_ROWS == 0 || top + spot.outer < ROWS) && k + spot.k < end)
      load_left(fetched->left[turn], problem, left_place(problem, top + spot.outer, k + spot.k));
  }
  FOR_SPOTS(spot, turn, RIGHT, BLOCK_COLUMNS) {
    UNROLLED(i, RIGHT_RUN) fetched->right[turn][i] = 0.0f;
    if ((FILTERS % BLOCK_COLUMNS == 0 || first_column + spot.outer < FILTERS) && k + spot.k < end)
      load_right(fetched->right[turn], problem, right_place(problem, first_column + spot.outer, k + spot.k));
  }
}

FUNCTION void stage_run(LOCAL float* slice, int pitch, const Spot spot, const float* run, int length, bool along_k) {
  LOCAL float* to = slice + spot.k * pitch + spot.outer;
#define WORD(i) rounded(run[i])
  if (length == 4 && !along_k) {
    float4 four;
    four.x = WORD(0), four.y = WORD(1), four.z = WORD(2), four.w = WORD(3);
    *(LOCAL float4*)to = four;
  } else {
    UNROLLED(i, length) to[i * pitch] = WORD(i);
  }
}

FUNCTION void stage_slice(const Fetched* fetched, LOCAL float* lefts, LOCAL float* rights) {
  FOR_SPOTS(spot, turn, LEFT, BLOCK_ROWS)
    stage_run(lefts, PITCH(BLOCK_ROWS), spot, fetched->left[turn], LEFT_RUN, LEFT_ALONG_K);
  FOR_SPOTS(spot, turn, RIGHT, BLOCK_COLUMNS)
    stage_run(rights, PITCH(BLOCK_COLUMNS), spot, fetched->right[turn], RIGHT_RUN, RIGHT_ALONG_K);
}

KERNEL tiles(OPERAND_PARAMETERS, EPILOGUE_READS, EPILOGUE_WRITES, OUT(float) parts) {
  // Two slices take turns, so one barrier per slice is enough.
  LOCAL_ARRAY float lefts[2][SLICE * PITCH(BLOCK_ROWS)];
  LOCAL_ARRAY float rights[2][SLICE * PITCH(BLOCK_COLUMNS)];
  const int across = CEIL_DIV(FILTERS, BLOCK_COLUMNS), blocks = across * CEIL_DIV(ROWS, BLOCK_ROWS);
  const int first_column = GROUP_ID % across * BLOCK_COLUMNS, top = GROUP_ID % blocks / across * BLOCK_ROWS;
  const int index = GROUP_ID / blocks % PROBLEMS, split = SPLITS == 1 ? 0 : GROUP_ID / blocks / PROBLEMS;
  const Problem operands = OPERANDS, problem = set_up(operands, index, live);
  const int begin = split * SPLIT_K, end = top >= problem.rows ? begin : min(problem.k_size, begin + SPLIT_K);

  float tile[TILE_COLUMNS][TILE_ROWS];
  UNROLLED(j, TILE_COLUMNS) UNROLLED(i, TILE_ROWS) tile[j][i] = 0.0f;
  Fetched fetched;
  fetch(&fetched, problem, top, first_column, begin, end);
  ROLLED(slice, CEIL_DIV(end - begin, SLICE)) {
    stage_slice(&fetched, lefts[slice & 1], rights[slice & 1]);
    BARRIER();
    if (SPLIT_K > SLICE) fetch(&fetched, problem, top, first_column, begin + (slice + 1) * SLICE, end);
    multiply_slice(tile, lefts[slice & 1], rights[slice & 1]);
  }

  READS(ALIGNED) WRITES(ALIGNED) ALIGNED(float, output) ALIGNED(float, parts)
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  UNROLLED(w, TILE_ROWS / WINDOW) UNROLLED(q, TILE_COLUMNS / QUAD) {
    const int row = top + tile_row(w * WINDOW), corner = first_column + tile_column(q * QUAD);
    if ((ROWS % BLOCK_ROWS == 0 || row < ROWS) && (FILTERS % BLOCK_COLUMNS == 0 || corner < FILTERS))
      UNROLLED(j, QUAD) if (FILTERS % QUAD == 0 || corner + j < FILTERS) {
        const float* sums = tile[q * QUAD + j] + w * WINDOW;
        if (SPLITS == 1) deliver_window(problem, epilogue, row, corner + j, sums);
        else UNROLLED(i, WINDOW) parts[PART_AT(split, index, row + i, corner + j)] = sums[i];
      }
  }
}

#elif FINISHING

#include "products/columns.cl"

// A team adds up the parts of one window.
KERNEL tiles(IN(float) parts, EPILOGUE_READS, EPILOGUE_WRITES) {
  LOCAL_ARRAY float team_sums[WINDOW][GROUP_SIZE];
  const int window = GROUP_ID * ACROSS + LOCAL_ID % ACROSS, column = window % FILTERS;
  const int row = window / FILTERS % (ROWS / WINDOW) * WINDOW, index = window / FILTERS / (ROWS / WINDOW);
  UNROLLED(i, WINDOW) {
    float sum = 0.0f;
    if (index < PROBLEMS)
      for (int split = MEMBER; split < SPLITS; split += TEAM) sum += parts[PART_AT(split, index, row + i, column)];
    sum = team_total(sum, team_sums[i]);
    if (MEMBER == 0) team_sums[i][LOCAL_ID] = sum;
  }
  // Only now, since Mesa's llvmpipe shares a private array among work-items if a loop with barriers fills it.
  float sums[WINDOW];
  UNROLLED(i, WINDOW) sums[i] = team_sums[i][LOCAL_ID];
  const Problem nothing = {0, 0, 0, 0, ROWS, K_SIZE, 0, 0, 0};
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  if (MEMBER == 0 && index < PROBLEMS) deliver_window(set_up(nothing, index, live), epilogue, row, column, sums);
}

#endif
