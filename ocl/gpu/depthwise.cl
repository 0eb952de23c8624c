// A correlation in which each of FILTERS channels has one filter to itself, and its weight gradient. Channels lie on
// neighbouring work-items, and nothing is staged: each value is used only a few times. Correlation in
// veles_lite/compiler/products/geometry.py gives the formula.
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
// A step makes one vector of a stretch.
KERNEL depthwise(IN(float) source, IN(float) weights, EPILOGUE_READS, EPILOGUE_WRITES) {
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  FOR_EACH(index, BATCH * STRETCHES_PER_SAMPLE * VECTORS(FILTERS)) {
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
    UNROLLED(j, TILE_COLUMNS) if (TARGET_COLUMNS % TILE_COLUMNS == 0 || stretch.x + j < TARGET_COLUMNS)
      deliver(epilogue, pixel + j, at, sums[j]);
  }
}
#else
// Adds a stretch to one vector of the TILE_Y kernel rows from `top` on.
FUNCTION void add_stretch(vec sums[TILE_Y][KERNEL_X], GLOBAL const float* source, GLOBAL const float* delta, int index,
                          int top, int at) {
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

// `parts` is (PARTS, KERNEL_Y, KERNEL_X, whole vectors).
#define IN_PARTS(part, ky, kx, vector) \
  (parts + ((((part) * KERNEL_Y + (ky)) * KERNEL_X + (kx)) * VECTORS(FILTERS) + (vector)) * WIDTH)
#define PER_PART CEIL_DIV(BATCH * STRETCHES_PER_SAMPLE, PARTS)

// A team sums one vector of TILE_Y kernel rows over one of PARTS of the stretches.
KERNEL depthwise(IN(float) source, IN(float) delta, OUT(float) parts) {
  LOCAL_ARRAY vec shared[GROUP_SIZE];
  const int groups_across = CEIL_DIV(VECTORS(FILTERS), ACROSS), groups_down = KERNEL_Y / TILE_Y;
  const int vector = GROUP_ID % groups_across * ACROSS + LOCAL_ID % ACROSS;
  const int at = min(vector, VECTORS(FILTERS) - 1) * WIDTH;
  const int top = GROUP_ID / groups_across % groups_down * TILE_Y, part = GROUP_ID / (groups_across * groups_down);
  const int end = min((part + 1) * PER_PART, BATCH * STRETCHES_PER_SAMPLE);
  vec sums[TILE_Y][KERNEL_X];
  UNROLLED(i, TILE_Y) UNROLLED(kx, KERNEL_X) sums[i][kx] = 0.0f;
  for (int index = part * PER_PART + MEMBER; index < end; index += TEAM)
    add_stretch(sums, source, delta, index, top, at);
  UNROLLED(i, TILE_Y) UNROLLED(kx, KERNEL_X) {
    const vec sum = team_total(sums[i][kx], shared);
    if (MEMBER == 0 && vector < VECTORS(FILTERS)) store(IN_PARTS(part, top + i, kx, vector), sum);
    BARRIER();
  }
}
#endif
