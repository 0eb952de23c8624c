// The weight gradient of winograd.cl's correlation, by its adjoint: again 16 multiplies for 4 pixels, not 36.
//
// The live samples' bands of BAND_ROWS target rows are dealt into PARTS, which sum_parts adds up afterwards. A task
// is one block of LANES filters and one slice of DEPTH channels, of one group and part. Its work-item transforms
// squares of 2×2 deltas and their 4×4 source pixels until it has CHUNK of them, and adds their products to the sums
// of each point, in tiles of TILE_CHANNELS × TILE_VECTORS. Only the final sums are transformed to taps.
// `parts` is (PARTS, GROUPS, BLOCKS, 3, 3, CHANNELS, LANES).

#include "cpu/stage.cl"
#include "cpu/tasks.cl"
#include "cpu/winograd_points.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define SLICES CEIL_DIV(CHANNELS, DEPTH)
#define TILES CEIL_DIV(DEPTH, TILE_CHANNELS)
#define STAGED_COLUMNS (2 * SQUARES_ACROSS + 2)
// The surplus holds the last tile's extra channels, whose sums are dropped, and parts the points' cache sets.
#define INPUT_POINT (CHUNK * DEPTH + 32 + WIDTH)
#define DELTA_POINT (CHUNK * LANES + WIDTH)
#define SUMS_POINT (TILES * TILE_CHANNELS * LANES)

#define SPREAD(a, b) {a, a + b, a - b, -b}
#define TO_TAPS(a, b, c, d) {a + 0.5f * (b + c), 0.5f * (b - c), 0.5f * (b + c) + d}

FUNCTION void transform_deltas(GLOBAL float* points, GLOBAL const float* pixels) {
  GLOBAL const float* below = pixels + 2 * SQUARES_ACROSS * LANES;
  const vec a = load(pixels), b = load(pixels + LANES), c = load(below), d = load(below + LANES);
  const vec upper[4] = SPREAD(a, b), lower[4] = SPREAD(c, d);
  UNROLLED(x, 4) {
    const vec line[4] = SPREAD(upper[x], lower[x]);
    UNROLLED(y, 4) store(points + (4 * y + x) * DELTA_POINT, line[y]);
  }
}

FUNCTION void add_chunk(GLOBAL float* sums, GLOBAL const float* inputs, GLOBAL const float* deltas, int squares) {
  ROLLED(point, 16) ROLLED(t, TILES) {
    GLOBAL float* to = sums + point * SUMS_POINT + t * TILE_CHANNELS * LANES;
    GLOBAL const float* input = inputs + point * INPUT_POINT + t * TILE_CHANNELS;
    GLOBAL const float* delta = deltas + point * DELTA_POINT;
    vec tile[TILE_CHANNELS][TILE_VECTORS];
    UNROLLED(c, TILE_CHANNELS) UNROLLED(v, TILE_VECTORS) tile[c][v] = 0.0f;
    ROLLED(square, squares) {
      vec dy[TILE_VECTORS];
      UNROLLED(v, TILE_VECTORS) dy[v] = load(delta + v * WIDTH);
      UNROLLED(c, TILE_CHANNELS) UNROLLED(v, TILE_VECTORS) tile[c][v] += input[c] * dy[v];
      input += DEPTH;
      delta += LANES;
    }
    UNROLLED(c, TILE_CHANNELS) UNROLLED(v, TILE_VECTORS)
      store(to + c * LANES + v * WIDTH, load(to + c * LANES + v * WIDTH) + tile[c][v]);
  }
}

FUNCTION void transform_sums(GLOBAL float* taps, GLOBAL const float* points) {
  vec rows[4][3];
  UNROLLED(y, 4) {
    GLOBAL const float* row = points + 4 * y * SUMS_POINT;
    const vec b = load(row + SUMS_POINT), c = load(row + 2 * SUMS_POINT);
    const vec line[3] = TO_TAPS(load(row), b, c, load(row + 3 * SUMS_POINT));
    UNROLLED(x, 3) rows[y][x] = line[x];
  }
  UNROLLED(x, 3) {
    const vec line[3] = TO_TAPS(rows[0][x], rows[1][x], rows[2][x], rows[3][x]);
    UNROLLED(y, 3) store(taps + (3 * y + x) * CHANNELS * LANES, line[y]);
  }
}

KERNEL winograd_gradient(IN(float) source, IN(int) source_offsets, IN(float) delta, IN(int) delta_offsets,
                         IN(int) live, OUT(int) counter, OUT(float) parts, OUT(float) scratch) {
  const Image source_image = SOURCE, target_image = TARGET;
  GLOBAL float* sums = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* inputs = sums + 16 * SUMS_POINT;
  GLOBAL float* deltas = inputs + 16 * INPUT_POINT;
  GLOBAL float* staged_deltas = deltas + 16 * DELTA_POINT;
  GLOBAL float* staged = staged_deltas + BAND_ROWS * 2 * SQUARES_ACROSS * LANES;
  const int bands = live[0] * BANDS, share = CEIL_DIV(BATCH * BANDS, PARTS);
  FOR_TASKS(task) {
    const int place = task / SLICES, from = task % SLICES * DEPTH;
    const int part = place / (GROUPS * BLOCKS), group = place / BLOCKS % GROUPS, block = place % BLOCKS;
    const int end = min(bands, (part + 1) * share);
    int waiting = 0;
    clear(sums, 16 * SUMS_POINT);
    for (int band = part * share; band < end; band++) {
      const int sample = band / BANDS, top = band % BANDS * BAND_ROWS;
      const int rows = 2 * CEIL_DIV(min(BAND_ROWS, target_image.rows - top), 2), squares = rows / 2 * SQUARES_ACROSS;
      const Patch delta_patch = {top, 0, rows, 2 * SQUARES_ACROSS, group * FILTERS, block * LANES, FILTERS, LANES};
      const Patch source_patch = {top - PADDING_Y, -PADDING_X, rows + 2, STAGED_COLUMNS,
                                  group * CHANNELS, from, CHANNELS, DEPTH};
      stage(staged_deltas, target_image, delta, delta_offsets, sample, delta_patch);
      stage(staged, source_image, source, source_offsets, sample, source_patch);
      ROLLED(square, squares) {
        const int y = square / SQUARES_ACROSS * 2, x = square % SQUARES_ACROSS * 2;
        ROLLED(v, DEPTH / WIDTH)
          transform_input(inputs + waiting * DEPTH + v * WIDTH, INPUT_POINT,
                          staged + (y * STAGED_COLUMNS + x) * DEPTH + v * WIDTH, STAGED_COLUMNS * DEPTH, DEPTH);
        ROLLED(v, TILE_VECTORS)
          transform_deltas(deltas + waiting * LANES + v * WIDTH,
                           staged_deltas + (y * 2 * SQUARES_ACROSS + x) * LANES + v * WIDTH);
        if (++waiting == CHUNK || (band == end - 1 && square == squares - 1)) {
          add_chunk(sums, inputs, deltas, waiting);
          waiting = 0;
        }
      }
    }
    ROLLED(c, min(DEPTH, CHANNELS - from)) ROLLED(v, TILE_VECTORS)
      transform_sums(parts + (place * 9 * CHANNELS + from + c) * LANES + v * WIDTH, sums + c * LANES + v * WIDTH);
  }
}
