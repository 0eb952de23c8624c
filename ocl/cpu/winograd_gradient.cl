// The weight gradient of winograd.cl's correlation, by its adjoint, with as few multiplies.
//
// The samples' squares are dealt into PARTS, which sum_parts adds up afterwards. A task is one block of LANES
// filters and SLICE channels, of one group and part. Its work-item transforms the deltas and the source
// pixels of CHUNK squares, and adds their products to the sums of each point, in tiles of TILE_CHANNELS × TILE_VECTORS.
// Only the final sums are transformed to taps. `parts` is (PARTS, GROUPS, BLOCKS, TAPS, TAPS, CHANNELS, LANES).

#include "cpu/tasks.cl"
#include "cpu/winograd_squares.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define SLICES CEIL_DIV(CHANNELS, SLICE)
#define TILES CEIL_DIV(SLICE, TILE_CHANNELS)
// The surplus holds the last tile's extra channels, whose sums are dropped, and parts the points' cache sets.
#define INPUT_POINT (CHUNK * SLICE + 32 + WIDTH)
#define DELTA_POINT (CHUNK * LANES + WIDTH)
#define SUMS_POINT (TILES * TILE_CHANNELS * LANES + WIDTH)

FUNCTION void add_chunk(GLOBAL float* sums, GLOBAL const float* inputs, GLOBAL const float* deltas, int squares,
                        int channels) {
  ROLLED(point, POINTS) ROLLED(t, CEIL_DIV(channels, TILE_CHANNELS)) {
    GLOBAL float* to = sums + point * SUMS_POINT + t * TILE_CHANNELS * LANES;
    GLOBAL const float* input = inputs + point * INPUT_POINT + t * TILE_CHANNELS;
    GLOBAL const float* delta = deltas + point * DELTA_POINT;
    vec tile[TILE_CHANNELS][TILE_VECTORS];
    UNROLLED(c, TILE_CHANNELS) UNROLLED(v, TILE_VECTORS) tile[c][v] = 0.0f;
    ROLLED(square, squares) {
      vec dy[TILE_VECTORS];
      UNROLLED(v, TILE_VECTORS) dy[v] = load(delta + v * WIDTH);
      UNROLLED(c, TILE_CHANNELS) UNROLLED(v, TILE_VECTORS) tile[c][v] += input[c] * dy[v];
      input += SLICE;
      delta += LANES;
    }
    UNROLLED(c, TILE_CHANNELS) UNROLLED(v, TILE_VECTORS)
      store(to + c * LANES + v * WIDTH, load(to + c * LANES + v * WIDTH) + tile[c][v]);
  }
}

FUNCTION void store_taps(GLOBAL float* taps, GLOBAL const float* points) {
  vec square[POINTS];
  UNROLLED(i, POINTS) square[i] = load(points + i * SUMS_POINT);
  scale_points(square);
  collect(square, TAPS);
  UNROLLED(y, TAPS) UNROLLED(x, TAPS) store(taps + (y * TAPS + x) * CHANNELS * LANES, square[y * SPAN + x]);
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
    const int end = min(BATCH * SQUARES_PER_SAMPLE, (part + 1) * per_part);
    clear(sums, POINTS * SUMS_POINT);
    for (int first = part * per_part; first < end; first += CHUNK) {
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
      add_chunk(sums, inputs, deltas, count, channels);
    }
    ROLLED(c, channels) ROLLED(v, TILE_VECTORS)
      store_taps(parts + (whole * TAPS * TAPS * CHANNELS + from + c) * LANES + v * WIDTH, sums + c * LANES + v * WIDTH);
  }
}
