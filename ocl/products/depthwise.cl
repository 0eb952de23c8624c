// A correlation in which each of FILTERS channels has one filter to itself, and its weight gradient. Channels lie on
// the vector lanes, or on neighbouring work-items, and nothing is staged or packed: each value is used only a few
// times. Correlation in veles_lite/compiler/products/geometry.py gives the formula.
//
// A stretch is TILE_COLUMNS neighbouring target pixels, a multiple of UP_X. Their taps share loads.

#include "products/columns.cl"
#include "products/epilogue.cl"

#define STRETCHES_ACROSS CEIL_DIV(TARGET_COLUMNS, TILE_COLUMNS)
#define STRETCHES_PER_SAMPLE (TARGET_ROWS * STRETCHES_ACROSS)
#define TAP_OFFSET(j, kx) ((j) * STRIDE_X + (kx) * DILATION_X - PADDING_X)

typedef struct { int sample, y, x; } Stretch;

FUNCTION Stretch stretch_at(int index) {
  const Stretch stretch = {index / STRETCHES_PER_SAMPLE, index / STRETCHES_ACROSS % TARGET_ROWS,
                           index % STRETCHES_ACROSS * TILE_COLUMNS};
  return stretch;
}

// Where the source row under a kernel row starts, or -1.
FUNCTION int source_row(const Stretch stretch, int ky) {
  const int y = stretch.y * STRIDE_Y + ky * DILATION_Y - PADDING_Y;
  if (y < 0 || y % UP_Y != 0 || y / UP_Y >= SOURCE_ROWS) return -1;
  return (stretch.sample * SOURCE_ROWS + y / UP_Y) * SOURCE_COLUMNS * FILTERS;
}

// It loads whether or not the pixel is inside, since the compiler merges only loads that always happen.
FUNCTION vec pixel_or_zero(GLOBAL const float* row, int x, int columns, int at) {
  const vec value = load_row(row + max(0, min(x, columns - 1)) * FILTERS, at, FILTERS);
  return x >= 0 && x < columns ? value : (vec)(0.0f);
}

FUNCTION vec under_tap(GLOBAL const float* row, const Stretch stretch, int offset, int at) {
  return pixel_or_zero(row, stretch.x * STRIDE_X / UP_X + offset / UP_X, SOURCE_COLUMNS, at);
}

#ifndef PARTS
// A step makes one vector of a stretch. A piece is PIECE steps: one, or whole stretches if the epilogue has totals.
#define STEPS (BATCH * STRETCHES_PER_SAMPLE * VECTORS(FILTERS))
KERNEL depthwise(IN(float) source, IN(float) weights, EPILOGUE_READS, EPILOGUE_WRITES) {
  const Epilogue whole = EPILOGUE_ARGUMENTS;
  Epilogue epilogue = whole;
  FOR_EACH(piece, CEIL_DIV(STEPS, PIECE)) ROLLED(step, STEPS % PIECE ? min(PIECE, STEPS - piece * PIECE) : PIECE) {
    if (step == 0) epilogue = open_part(whole, piece, 0, 0, VECTORS(FILTERS));
    const int index = piece * PIECE + step;
    const Stretch stretch = stretch_at(index / VECTORS(FILTERS));
    const int at = index % VECTORS(FILTERS) * WIDTH;
    vec sums[TILE_COLUMNS];
    UNROLLED(j, TILE_COLUMNS) sums[j] = 0.0f;
    ROLLED(ky, KERNEL_Y) {
      const int row = source_row(stretch, ky);
      if (row >= 0) UNROLLED(kx, KERNEL_X) {
        const vec weight = load_row(weights + FIRST_WEIGHT + ky * Y_STEP + kx * X_STEP, at, FILTERS);
        UNROLLED(j, TILE_COLUMNS) if (TAP_OFFSET(j, kx) % UP_X == 0)
          sums[j] += weight * under_tap(source + row, stretch, TAP_OFFSET(j, kx), at);
      }
    }
    const int pixel = (stretch.sample * TARGET_ROWS + stretch.y) * TARGET_COLUMNS + stretch.x;
    UNROLLED(j, TILE_COLUMNS) if (stretch.x + j < TARGET_COLUMNS) deliver(epilogue, pixel + j, at, sums[j]);
  }
}
#else
// A team sums one vector of TILE_Y kernel rows over one of PARTS of the stretches.
// `parts` is (PARTS, KERNEL_Y, KERNEL_X, whole vectors).
KERNEL depthwise(IN(float) source, IN(float) delta, OUT(float) parts) {
  LOCAL_ARRAY vec shared[GROUP_SIZE];
  const int groups_across = CEIL_DIV(VECTORS(FILTERS), ACROSS), groups_down = KERNEL_Y / TILE_Y;
  const int vector = GROUP_ID % groups_across * ACROSS + LOCAL_ID % ACROSS;
  const int at = min(vector, VECTORS(FILTERS) - 1) * WIDTH;
  const int top = GROUP_ID / groups_across % groups_down * TILE_Y, part = GROUP_ID / (groups_across * groups_down);
  const int per_part = CEIL_DIV(BATCH * STRETCHES_PER_SAMPLE, PARTS);
  const int end = min((part + 1) * per_part, BATCH * STRETCHES_PER_SAMPLE);
  vec sums[TILE_Y][KERNEL_X];
  UNROLLED(i, TILE_Y) UNROLLED(kx, KERNEL_X) sums[i][kx] = 0.0f;
  for (int index = part * per_part + MEMBER; index < end; index += TEAM) {
    const Stretch stretch = stretch_at(index);
    GLOBAL const float* deltas = delta + (stretch.sample * TARGET_ROWS + stretch.y) * TARGET_COLUMNS * FILTERS;
    UNROLLED(i, TILE_Y) {
      const int row = source_row(stretch, top + i);
      if (row >= 0) UNROLLED(j, TILE_COLUMNS) {
        if (TARGET_COLUMNS % TILE_COLUMNS != 0 && stretch.x + j >= TARGET_COLUMNS) continue;
        const vec dy = load_row(deltas + (stretch.x + j) * FILTERS, at, FILTERS);
        UNROLLED(kx, KERNEL_X) sums[i][kx] += dy * under_tap(source + row, stretch, TAP_OFFSET(j, kx), at);
      }
    }
  }
  UNROLLED(i, TILE_Y) UNROLLED(kx, KERNEL_X) {
    const vec sum = team_total(sums[i][kx], shared);
    if (MEMBER == 0 && vector < VECTORS(FILTERS))
      store(parts + (((part * KERNEL_Y + top + i) * KERNEL_X + kx) * VECTORS(FILTERS) + vector) * WIDTH, sum);
    BARRIER();
  }
}
#endif
