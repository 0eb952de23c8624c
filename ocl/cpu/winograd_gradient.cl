// The weight gradient of winograd.cl's correlation, by its adjoint, with as few multiplies.
//
// The samples' squares are dealt into PARTS, which sum_parts adds up afterwards. A task is one block of LANES
// filters and SLICE channels, of one group and part. Its work-item transforms the deltas and the source
// pixels of CHUNK squares, and adds their products to the sums of each point, in tiles of TILE_CHANNELS × TILE_VECTORS.
// Only the final sums are transformed to taps. `parts` is (PARTS, GROUPS, BLOCKS, TAPS, TAPS, CHANNELS, LANES).
// If PLAIN, there is one part, and `parts` is the gradient itself.

#include "cpu/blocks.cl"
#include "cpu/tasks.cl"
#include "cpu/winograd_squares.cl"
#if PLAIN
#include "cpu/winograd_plain.cl"
#endif

#define SLICES CEIL_DIV(CHANNELS, SLICE)
#define TILES CEIL_DIV(SLICE, TILE_CHANNELS)
// The surplus holds the last tile's extra channels, whose sums are dropped, and parts the points' cache sets.
#define INPUT_POINT (CHUNK * SLICE + 32 + WIDTH)
#define DELTA_POINT (CHUNK * LANES + WIDTH)
#define SUMS_POINT (TILES * TILE_CHANNELS * LANES + WIDTH)

FUNCTION void add_point(GLOBAL float* sums, GLOBAL const float* input, GLOBAL const float* delta, int squares,
                        bool goes_on, int vectors) {
  vec tile[TILE_CHANNELS][TILE_VECTORS];
  UNROLLED(c, TILE_CHANNELS) UNROLLED(v, TILE_VECTORS) tile[c][v] = 0.0f;
  ROLLED(square, squares) {
    vec dy[TILE_VECTORS];
    UNROLLED(v, TILE_VECTORS) dy[v] = load(delta + v * WIDTH);
    UNROLLED(c, TILE_CHANNELS) FOR_OWN_VECTORS(v) tile[c][v] += input[c] * dy[v];
    input += SLICE;
    delta += LANES;
  }
  if (goes_on) UNROLLED(c, TILE_CHANNELS) FOR_OWN_VECTORS(v) tile[c][v] += load(sums + c * LANES + v * WIDTH);
  UNROLLED(c, TILE_CHANNELS) UNROLLED(v, TILE_VECTORS) store(sums + c * LANES + v * WIDTH, tile[c][v]);
}

FUNCTION void find_taps(vec* taps, int step, GLOBAL const float* points) {
  vec square[POINTS];
  UNROLLED(i, POINTS) square[i] = load(points + i * SUMS_POINT);
  scale_points(square);
  collect(square, TAPS);
  UNROLLED(y, TAPS) UNROLLED(x, TAPS) taps[(y * TAPS + x) * step] = square[y * SPAN + x];
}

// One vector of a block's filters, for up to WIDTH channels from `first` on.
FUNCTION void store_taps(GLOBAL float* parts, GLOBAL const float* points, int block, int vector, int first) {
  const int start = block * TAPS * TAPS * CHANNELS * TILE_VECTORS + vector, count = min(WIDTH, CHANNELS - first);
#if PLAIN && IN_SQUARES && !ALONG_TAPS
  vec taps[TAPS * TAPS][WIDTH] = {0};
  ROLLED(c, count) find_taps(taps[0] + c, WIDTH, points + c * LANES);
  ROLLED(tap, TAPS * TAPS) store_stretch(parts, start + tap * CHANNELS * TILE_VECTORS, first, taps[tap]);
#else
  ROLLED(c, count) {
    const int run = start + (first + c) * TILE_VECTORS;
    vec taps[TAPS * TAPS];
    find_taps(taps, 1, points + c * LANES);
#if PLAIN && ALONG_TAPS
    UNROLLED(stretch, STRETCHES) {
      vec lines[WIDTH];
      UNROLLED(i, WIDTH) {
        const int tap = min(stretch * WIDTH + i, RUN - 1);
        lines[i] = taps[RUN_STEP > 0 ? tap : RUN - 1 - tap];
      }
      store_stretch(parts, run, stretch * WIDTH, lines);
    }
#elif PLAIN
    UNROLLED(tap, TAPS * TAPS) store_line(parts, line_at(block, tap / TAPS, tap % TAPS, first + c, vector), taps[tap]);
#else
    UNROLLED(tap, TAPS * TAPS) store(parts + (run + tap * CHANNELS * TILE_VECTORS) * WIDTH, taps[tap]);
#endif
  }
#endif
}

KERNEL winograd_gradient(IN(float) source, IN(int) source_offsets, IN(float) delta, IN(int) delta_offsets,
                         OUT(int) counter, OUT(float) parts, OUT(float) scratch) {
  const Image source_image = SOURCE, target_image = TARGET;
  GLOBAL float* sums = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* inputs = sums + POINTS * SUMS_POINT;
  GLOBAL float* deltas = inputs + POINTS * INPUT_POINT;
  GLOBAL float* staged = deltas + POINTS * DELTA_POINT;
  const int per_part = CEIL_DIV(BATCH * SQUARES_PER_SAMPLE, PARTS);
  FOR_TASKS(task, PARTS * GROUPS * BLOCKS * SLICES) {
    const int whole = task / SLICES, from = task % SLICES * SLICE, channels = min(SLICE, CHANNELS - from);
    const int part = whole / (GROUPS * BLOCKS), group = whole / BLOCKS % GROUPS, block = whole % BLOCKS;
    const int start = part * per_part, end = min(BATCH * SQUARES_PER_SAMPLE, start + per_part);
    if (start >= end) clear(sums, POINTS * SUMS_POINT);
    for (int first = start; first < end; first += CHUNK) {
      const int count = min(CHUNK, end - first);
      ROLLED(i, count) {
        const Place place = place_of(first + i);
        const Patch under =
            {place.y - PADDING_Y, place.x - PADDING_X, SPAN, SPAN, group * CHANNELS, from, CHANNELS, SLICE};
        const Patch own = {place.y, place.x, SIDE, SIDE, group * FILTERS, block * LANES, FILTERS, LANES};
        transform_patch(inputs + i * SLICE, INPUT_POINT, staged, source_image, source,
            source_offsets, place.sample, under);
        transform_patch(deltas + i * LANES, DELTA_POINT, staged, target_image, delta, delta_offsets, place.sample, own);
      }
      ROLLED(point, POINTS) {
#if PLAIN
        if (first + count == end) expect_slice(parts, whole, from, point);
#endif
        const int coming = min(CHUNK, end - first - count);
        expect_squares(source_image, source + group * CHANNELS + from, first + CHUNK, coming, NEW_PIXELS, SLICE, point);
        expect_squares(target_image, delta + group * FILTERS + block * LANES, first + CHUNK, coming, 0, LANES, point);
        ROLLED(t, CEIL_DIV(channels, TILE_CHANNELS)) {
          WITH_VECTORS(add_point, block, sums + point * SUMS_POINT + t * TILE_CHANNELS * LANES,
                       inputs + point * INPUT_POINT + t * TILE_CHANNELS, deltas + point * DELTA_POINT, count,
                       first > start)
        }
      }
    }
    ROLLED(v, TILE_VECTORS) for (int c = 0; c < channels; c += WIDTH)
      store_taps(parts, sums + c * LANES + v * WIDTH, whole, v, from + c);
  }
}
