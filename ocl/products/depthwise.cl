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
// So many stretches ahead, a CPU prefetches.
#define AHEAD (FILTERS < 64 ? 4 : FILTERS < 128 ? 2 : 1)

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

// The pixels that the stretch AHEAD is the first to read: those of its lowest rows.
FUNCTION void expect_source(GLOBAL const float* source, const Stretch stretch, int at) {
#if CPU_SHAPES
  const int lowest = (stretch.y * STRIDE_Y + (KERNEL_Y - 1) * DILATION_Y - PADDING_Y) / UP_Y;
  const int x = (stretch.x + AHEAD * TILE_COLUMNS) * STRIDE_X / UP_X + 1;
  // Past the end of a row, the next stretch begins STRIDE_Y rows lower.
  const int y = lowest + (x > SOURCE_COLUMNS ? STRIDE_Y - 1 : 0);
  GLOBAL const float* first = source + ((stretch.sample * SOURCE_ROWS + y) * SOURCE_COLUMNS + x) * FILTERS + at;
  UNROLLED(i, min(STRIDE_Y, KERNEL_Y)) UNROLLED(j, TILE_COLUMNS * min(STRIDE_X, KERNEL_X) / UP_X)
    prefetch(first + (j - i * SOURCE_COLUMNS) * FILTERS, 1);
#endif
}

#ifndef PARTS
// A step makes one vector of a stretch. A piece is PIECE steps: one, or whole stretches if the epilogue has totals.
#define STEPS (BATCH * STRETCHES_PER_SAMPLE * VECTORS(FILTERS))
KERNEL depthwise(IN(float) source, IN(float) weights, EPILOGUE_READS, EPILOGUE_WRITES) {
  const Epilogue whole = EPILOGUE_ARGUMENTS;
  Epilogue epilogue = whole;
  FOR_EACH(piece, CEIL_DIV(STEPS, PIECE)) ROLLED(step, PIECE > 1 ? min(PIECE, STEPS - piece * PIECE) : 1) {
    if (step == 0) epilogue = open_part(whole, piece, 0, 0, VECTORS(FILTERS));
    const int index = piece * PIECE + step;
    const Stretch stretch = stretch_at(index / VECTORS(FILTERS));
    const int at = index % VECTORS(FILTERS) * WIDTH;
    expect_source(source, stretch, at);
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
    UNROLLED(j, TILE_COLUMNS) if (TARGET_COLUMNS % TILE_COLUMNS == 0 || stretch.x + j < TARGET_COLUMNS) {
      expect(epilogue, (pixel + j + AHEAD * TILE_COLUMNS) * FILTERS + at);
      deliver(epilogue, pixel + j, at, sums[j]);
    }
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

#if CPU_SHAPES
// A step sums one of PARTS of the stretches. It goes through memory in order, a RUN of stretches at a time.
#define RUN AHEAD
KERNEL depthwise(IN(float) source, IN(float) delta, OUT(float) parts) {
  FOR_EACH(part, PARTS) {
    const int end = min((part + 1) * PER_PART, BATCH * STRETCHES_PER_SAMPLE);
    ROLLED(vector, KERNEL_Y * KERNEL_X * VECTORS(FILTERS)) store(IN_PARTS(part, 0, 0, vector), 0.0f);
    for (int first = part * PER_PART; first < end; first += RUN) ROLLED(vector, VECTORS(FILTERS))
      for (int top = 0, at = vector * WIDTH; top < KERNEL_Y; top += TILE_Y) {
        vec sums[TILE_Y][KERNEL_X];
        UNROLLED(i, TILE_Y) UNROLLED(kx, KERNEL_X) sums[i][kx] = load(IN_PARTS(part, top + i, kx, vector));
        ROLLED(step, min(RUN, end - first)) {
          if (top == 0) {
            const Stretch stretch = stretch_at(first + step);
            const int pixel = (stretch.sample * TARGET_ROWS + stretch.y) * TARGET_COLUMNS + stretch.x;
            expect_source(source, stretch, at);
            UNROLLED(j, TILE_COLUMNS) prefetch(delta + (pixel + j + AHEAD * TILE_COLUMNS) * FILTERS + at, 1);
          }
          add_stretch(sums, source, delta, first + step, top, at);
        }
        UNROLLED(i, TILE_Y) UNROLLED(kx, KERNEL_X) store(IN_PARTS(part, top + i, kx, vector), sums[i][kx]);
      }
  }
}
#else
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
#endif
