// The products of gpu/tiles.cl on tensor cores. That file describes the operands, and finishes the SPLITS.
//
// A work-group of WARPS_DOWN × WARPS_ACROSS warps makes a block of the result, and each warp a tile of TILE_ROWS ×
// TILE_COLUMNS. They go along K in slices of SLICE, which gpu/tensor_slices.cuh brings, and through a slice in
// steps of one instruction's depth. At the end the block's sums pass through shared memory, so that the epilogue gets
// whole lines.

#define BLOCK_ROWS (WARPS_DOWN * TILE_ROWS)
#define BLOCK_COLUMNS (WARPS_ACROSS * TILE_COLUMNS)
// A block holds whole windows.
#define USED_ROWS (BLOCK_ROWS / WINDOW * WINDOW)
#define STEPS (SLICE / (8 * PACK))

#include "gpu/tensor_slices.cl"

typedef Slices<true> Lefts;
typedef Slices<false> Rights;
// For each 16 rows and 8 columns, the four sums of mma.cuh.
typedef float Tile[TILE_ROWS / 16][TILE_COLUMNS / 8][4];

FUNCTION int following(int stage, int stages) { return stage == stages - 1 ? 0 : stage + 1; }
FUNCTION int preceding(int stage, int stages) { return stage == 0 ? stages - 1 : stage - 1; }

FUNCTION void multiply(Tile tile, const Problem problem, Lefts& lefts, Rights& rights, int begin, int end) {
  lefts.gather(problem, begin, end), rights.gather(problem, begin, end);
  UNROLLED(stage, STAGES - 1) {
    lefts.copy(problem, stage, begin + stage * SLICE, end), rights.copy(problem, stage, begin + stage * SLICE, end);
    commit_copies();
  }
  lefts.store_gathered(0), rights.store_gathered(0);
  lefts.gather(problem, begin + SLICE, end), rights.gather(problem, begin + SLICE, end);
  wait_for_copies<STAGES - 2>();
  BARRIER();

  // The next step's fragments load while this step's multiply, also from one slice to the next.
  uint a[2][TILE_ROWS / 16][4], b[2][TILE_COLUMNS / 16][4];
  int left_stage = 0, right_stage = 0;
  lefts.load_fragments(a[0], 0, 0), rights.load_fragments(b[0], 0, 0);
  ROLLED(slice, CEIL_DIV(end - begin, SLICE)) UNROLLED(step, STEPS) {
    const int k = begin + slice * SLICE, now = step % 2;
    if (step < STEPS - 1) {
      lefts.copy(problem, preceding(left_stage, STAGES), k + (STAGES - 1) * SLICE, end, step, STEPS - 1);
      rights.copy(problem, preceding(right_stage, STAGES), k + (STAGES - 1) * SLICE, end, step, STEPS - 1);
    } else {
      left_stage = following(left_stage, Lefts::stages), right_stage = following(right_stage, Rights::stages);
      lefts.store_gathered(left_stage), rights.store_gathered(right_stage);
      lefts.gather(problem, k + 2 * SLICE, end), rights.gather(problem, k + 2 * SLICE, end);
      commit_copies();
      wait_for_copies<STAGES - 2>();
      BARRIER();
    }
    lefts.load_fragments(a[1 - now], left_stage, (step + 1) % STEPS);
    rights.load_fragments(b[1 - now], right_stage, (step + 1) % STEPS);
    Lefts::round(a[now]), Rights::round(b[now]);
    UNROLLED(m, TILE_ROWS / 16) UNROLLED(n, TILE_COLUMNS / 8) {
      float* sums = tile[m][n];
      const uint *left = a[now][m], *right = b[now][n / 2] + n % 2 * 2;
      mma(sums[0], sums[1], sums[2], sums[3], left[0], left[1], left[2], left[3], right[0], right[1]);
    }
  }
  wait_for_copies<0>();
  BARRIER();
}

// The block's sums have their columns in order, and their rows as the strips hold them. The pitch spreads the banks.
#define SUMS_PITCH (CEIL_DIV(BLOCK_COLUMNS, 32) * 32 + (Rights::span == 4 ? 4 : 8 * Rights::span))

FUNCTION uint line_of(uint row) {
  const uint span = Lefts::span;
  return row / (8 * span) * 8 * span + row % span * 8 + row / span % 8;
}

FUNCTION void share_tile(float* block, const Tile tile, int top, int first_column) {
  constexpr int span = Rights::span;
  UNROLLED(strip, TILE_ROWS / 8) UNROLLED(n, TILE_COLUMNS / (8 * span)) {
    float own[2 * span];
    UNROLLED(j, 2 * span) own[j] = tile[strip / 2][span * n + j % span][strip % 2 * 2 + j / span];
    float* to = block + (top + 8 * strip + LANE_GROUP) * SUMS_PITCH + first_column + span * (8 * n + 2 * LANE_PLACE);
    store_floats<2 * span>(to, own);
  }
}

// So many neighbouring columns go to one work-item, and move as one vector.
#define QUAD (FILTERS % 4 == 0 ? 4 : 1)

// A whole block needs no tests, and so the loads of several turns can overlap.
template <bool is_whole>
FUNCTION void deliver_block(const Problem problem, const Epilogue epilogue, float* parts, const float* block, int top,
                            int first_column) {
  constexpr uint quads = BLOCK_COLUMNS / QUAD, count = USED_ROWS / WINDOW * quads;
#pragma unroll(WINDOW > 1 ? 2 : 4)
  for (uint turn = 0; turn < CEIL_DIV(count, GROUP_SIZE); turn++) {
    const uint at = turn * GROUP_SIZE + LOCAL_ID, down = at / quads * WINDOW, aside = at % quads * QUAD;
    const int row = top + down, column = first_column + aside;
    if ((count % GROUP_SIZE != 0 && at >= count) || (!is_whole && (row >= ROWS || column >= FILTERS))) continue;
    float lines[WINDOW][QUAD];
    UNROLLED(i, WINDOW) load_floats<QUAD>(lines[i], block + line_of(down + i) * SUMS_PITCH + aside);
    if (SPLITS > 1) UNROLLED(i, WINDOW) store_floats<QUAD>(parts + (row + i) * FILTERS + column, lines[i]);
    else UNROLLED(j, QUAD) {
      float sums[WINDOW];
      UNROLLED(i, WINDOW) sums[i] = lines[i][j];
      deliver_window(problem, epilogue, row, column + j, sums);
    }
  }
}

extern "C" __global__ __launch_bounds__(GROUP_SIZE, RESIDENT)
void tiles(OPERAND_PARAMETERS, EPILOGUE_READS, EPILOGUE_WRITES, OUT(float) parts) {
  DYNAMIC_LOCAL_BYTES(memory);
  static_assert(Lefts::stages * Lefts::stage_bytes + Rights::stages * Rights::stage_bytes <= LOCAL_BYTES);
  static_assert(4 * BLOCK_ROWS * SUMS_PITCH <= LOCAL_BYTES && STEPS % 2 == 0);
  const uint across = CEIL_DIV(FILTERS, BLOCK_COLUMNS), blocks = across * CEIL_DIV(ROWS, USED_ROWS);
  const uint first_column = GROUP_ID % across * BLOCK_COLUMNS, top = GROUP_ID % blocks / across * USED_ROWS;
  const int index = GROUP_ID / blocks % PROBLEMS, split = SPLITS == 1 ? 0 : GROUP_ID / blocks / PROBLEMS;
  const Problem operands = OPERANDS, problem = set_up(operands, index, live);
  const int begin = split * SPLIT_K, end = top >= problem.rows ? begin : min(problem.k_size, begin + SPLIT_K);

  const uint warp = (uint)LOCAL_ID / 32;
  const uint warp_top = warp / WARPS_ACROSS * TILE_ROWS, warp_left = warp % WARPS_ACROSS * TILE_COLUMNS;
  Lefts lefts(problem, memory, top, warp_top);
  Rights rights(problem, memory + Lefts::stages * Lefts::stage_bytes, first_column, warp_left);
  Tile tile = {};
  multiply(tile, problem, lefts, rights, begin, end);
  float* block = (float*)memory;
  share_tile(block, tile, warp_top, warp_left);
  BARRIER();

  // Not the reads: the compiler would no longer take them for read-only, and wait with each for the store before it.
  WRITES(ALIGNED) ALIGNED(float, output) ALIGNED(float, chosen_sums) ALIGNED(int, offsets)
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  float* own_parts = parts + PART_AT(split, index, 0, 0);
  const bool is_whole = (ROWS % USED_ROWS == 0 || top + USED_ROWS <= ROWS) &&
                        (FILTERS % BLOCK_COLUMNS == 0 || first_column + BLOCK_COLUMNS <= FILTERS);
  if (is_whole) deliver_block<true>(problem, epilogue, own_parts, block, top, first_column);
  else deliver_block<false>(problem, epilogue, own_parts, block, top, first_column);
}
