// What grouped.cl and grouped_gradient.cl share. A group has CHANNELS channels and GROUP_FILTERS filters, and a vector
// holds the filters of several groups. FILTERS counts those of all groups.
//
// A sample's target is cut into patches of PATCH_ROWS × PATCH_COLUMNS pixels, and the filters into blocks of BLOCK
// vectors. A work-item goes down a block of a patch row by row. It stages the source rows that are new, aligned and
// between zeros, in a ring that stays in the cache: (RING_ROWS, BLOCK, STAGED_COLUMNS, SOURCE_VECTORS, WIDTH).
// So memory is read once, and in its order.

#include "cpu/stage.cl"
#include "cpu/tasks.cl"

#define PATCHES (BATCH * PATCHES_DOWN * PATCHES_ACROSS)
#define BLOCKS CEIL_DIV(VECTORS(FILTERS), BLOCK)
#define TAPS (KERNEL_Y * KERNEL_X)
#define CHANNELS_UNDER(filters) ((filters) / GROUP_FILTERS * CHANNELS)
#define SOURCE_VECTORS VECTORS(CHANNELS_UNDER(WIDTH))
#define PIXEL_FLOATS (SOURCE_VECTORS * WIDTH)
#define LINE_PITCH (STAGED_COLUMNS * PIXEL_FLOATS)
#define RING_PITCH (BLOCK * LINE_PITCH)

// With a call of its own for a last vector that isn't full, neither has to ask how many lanes it has.
#define WITH_LANES(function, at, ...)                                                  \
  if (FILTERS % WIDTH == 0 || at + WIDTH <= FILTERS) function(__VA_ARGS__, at, WIDTH); \
  else function(__VA_ARGS__, FILTERS / WIDTH * WIDTH, FILTERS % WIDTH);

// A patch's target pixels, and a block's vectors of filters from `from` on. Staging begins at the source column
// `origin`, and the staged columns from `begin` to `end` lie in the image.
typedef struct { int sample, top, bottom, left, columns, from, vectors, origin, begin, end; } Piece;

FUNCTION Piece piece_at(uint patch, int block) {
  const Image source = SOURCE, target = TARGET;
  const int top = patch / PATCHES_ACROSS % PATCHES_DOWN * PATCH_ROWS, left = patch % PATCHES_ACROSS * PATCH_COLUMNS;
  const int origin = (left * STRIDE_X - PADDING_X - SHIFT_X) / UP_X;
  const Piece piece = {
      patch / (PATCHES_DOWN * PATCHES_ACROSS), top, min(top + PATCH_ROWS, target.rows),
      left, min(PATCH_COLUMNS, target.columns - left),
      block * BLOCK * WIDTH, min(BLOCK, VECTORS(FILTERS) - block * BLOCK),
      origin, clamp(-origin, 0, STAGED_COLUMNS), clamp(source.columns - origin, 0, STAGED_COLUMNS)};
  return piece;
}

// A target row, and the source rows from `first` to `end` that it is the first to need.
typedef struct { int y, first, end; } Row;

// How many source rows lie above this place of the padded, upsampled source.
FUNCTION int rows_above(int place) {
  const Image source = SOURCE;
  return min((uint)max(0, place - PADDING_Y + UP_Y - 1) / UP_Y, (uint)source.rows);
}

FUNCTION Row row_at(const Piece piece, int y) {
  const int cells = (KERNEL_Y - 1) * DILATION_Y + 1, known = y > piece.top ? max(0, cells - STRIDE_Y) : 0;
  const Row row = {y, rows_above(y * STRIDE_Y + known), rows_above(y * STRIDE_Y + cells)};
  return row;
}

// Where the staged row under a kernel row starts, or -1.
FUNCTION int staged_row(int target_y, int ky) {
  const Image source = SOURCE;
  const uint y = target_y * STRIDE_Y + ky * DILATION_Y - PADDING_Y;
  return y % UP_Y == 0 && y < source.rows * UP_Y ? y / UP_Y % RING_ROWS * RING_PITCH : -1;
}

FUNCTION void stage_padding(GLOBAL float* ring, const Piece piece) {
  ROLLED(line, RING_ROWS * BLOCK) {
    clear(ring + line * LINE_PITCH, piece.begin * PIXEL_FLOATS);
    clear(ring + line * LINE_PITCH + piece.end * PIXEL_FLOATS, (STAGED_COLUMNS - piece.end) * PIXEL_FLOATS);
  }
}

FUNCTION void stage_pixel(GLOBAL float* to, GLOBAL const float* source, int start, int at, int lanes) {
  const Image image = SOURCE;
  const int channels = CHANNELS_UNDER(lanes);
  UNROLLED(i, SOURCE_VECTORS)
    store(to + i * WIDTH,
          i * WIDTH < channels ? load_entries(image, source, start + CHANNELS_UNDER(at), i * WIDTH, channels) : 0.0f);
}

FUNCTION void stage_rows(GLOBAL float* ring, GLOBAL const float* source, const Piece piece, const Row row) {
  const Image image = SOURCE;
  for (uint y = row.first; y < row.end; y++) {
    const int start = pixel_start(image, piece.sample, y, piece.origin);
    for (int x = piece.begin; x < piece.end; x++) UNROLLED(v, BLOCK) if (v < piece.vectors) {
      GLOBAL float* to = ring + y % RING_ROWS * RING_PITCH + v * LINE_PITCH + x * PIXEL_FLOATS;
      const int at = piece.from + v * WIDTH;
      WITH_LANES(stage_pixel, at, to, source, start + x * image.channels)
    }
  }
}

// Of a staged pixel, the channel `c` of each lane's own group.
FUNCTION vec dealt(GLOBAL const float* pixel, int c) {
  if (CHANNELS * GROUP_FILTERS == 1) return load(pixel);
  Floats loaded[SOURCE_VECTORS], own;
  // Were it not volatile, the compiler would load each lane by itself in place of one shuffle.
  UNROLLED(i, SOURCE_VECTORS) loaded[i].all = ((volatile GLOBAL const vec*)pixel)[i];
  UNROLLED(lane, WIDTH) {
    const int channel = CHANNELS_UNDER(lane) + c;
    own.lane[lane] = loaded[channel / WIDTH].lane[channel % WIDTH];
  }
  return own.all;
}

// A run is RUN_TAPS of a kernel row, from `first` on. Each value under so many pixels' runs is loaded once, at its
// `place`, and meets all of its taps. With a dilation, a run is one tap.
#define RUNS_ACROSS CEIL_DIV(KERNEL_X, RUN_TAPS)
#define FOR_PLACES(place, pixels, first) \
  UNROLLED(place, (pixels - 1) * STRIDE_X + min(RUN_TAPS, KERNEL_X - (first))) if (place % STRIDE_X < RUN_TAPS)
#define FOR_MEETINGS(tap, j, place, pixels, first)                                                  \
  UNROLLED(tap, RUN_TAPS) for (int j = (place - tap) / STRIDE_X, once = 1; once; once = 0) \
    if (place >= tap && (place - tap) % STRIDE_X == 0 && j < pixels && (first) + tap < KERNEL_X)

// A CPU would wait for the next row's operands. So with each vector `v` of a row, a work-item prefetches a share of
// them. This visits the cache lines of a block's `floats` in each pixel, from `start` on.
#define BLOCK_LINES(image, floats) \
  (CEIL_DIV(min(floats, image.channels), LINE_FLOATS) + (BLOCKS > 1 && image.channels % LINE_FLOATS))
#define FOR_SHARE(entry, image, start, columns, floats, v)                                  \
  for (int x = v * (columns) / BLOCK, x_end = (v + 1) * (columns) / BLOCK; x < x_end; x++) \
    UNROLLED(line, BLOCK_LINES(image, floats))                                              \
      for (int entry = (start) + x * image.channels + line * LINE_FLOATS, once = 1; once; once = 0)
#define FOR_TARGET_SHARE(entry, image, piece, row, v) \
  FOR_SHARE(entry, image, pixel_start(image, piece.sample, row.y, piece.left) + piece.from, piece.columns, \
            BLOCK * WIDTH, v)

FUNCTION void expect_source(GLOBAL const float* source, const Piece piece, const Row row, int v) {
  const Image image = SOURCE;
  if (!image.narrow) for (int y = row.first; y < row.end; y++) {
    const int start = pixel_start(image, piece.sample, y, piece.origin + piece.begin) + CHANNELS_UNDER(piece.from);
    FOR_SHARE(entry, image, start, piece.end - piece.begin, CHANNELS_UNDER(BLOCK * WIDTH), v)
      prefetch(source + entry, 1);
  }
}
