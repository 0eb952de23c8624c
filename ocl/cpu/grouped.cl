// A correlation whose groups have too few filters for a vector, such as a depthwise one. See grouped_rows.cl.
//
// A task is a block of a patch. Its work-item sums tiles of one vector of TILE_COLUMNS neighbouring pixels, a multiple
// of UP_X. `packed` is (vectors, KERNEL_Y, KERNEL_X, CHANNELS, WIDTH).

#include "cpu/grouped_rows.cl"
#include "products/epilogue.cl"

// A depthwise tile has so few multiplies that loops would show.
#if CHANNELS == 1
#define FOR_PIXELS(j, count) UNROLLED(j, TILE_COLUMNS) if (j <= (image.columns - 1) % TILE_COLUMNS || j < count)
#else
#define FOR_PIXELS ROLLED
#endif
#if CHANNELS * TAPS <= 9
#define FOR_KERNEL_ROWS UNROLLED
#else
#define FOR_KERNEL_ROWS ROLLED
#endif

FUNCTION void sum_tile(vec* sums, GLOBAL const float* ring, GLOBAL const float* weights, int y) {
  vec tile[TILE_COLUMNS];
  UNROLLED(j, TILE_COLUMNS) tile[j] = 0.0f;
  FOR_KERNEL_ROWS(ky, KERNEL_Y) {
    const int row = staged_row(y, ky);
    if (row >= 0) UNROLLED(c, CHANNELS) UNROLLED(run, RUNS_ACROSS) FOR_PLACES(place, TILE_COLUMNS, run * RUN_TAPS) {
      const int first = run * RUN_TAPS, x = place + first * DILATION_X + SHIFT_X;
      if (x % UP_X != 0) continue;
      const vec value = dealt(ring + row + x / UP_X * PIXEL_FLOATS, c);
      FOR_MEETINGS(tap, j, place, TILE_COLUMNS, first)
        tile[j] += load(weights + ((ky * KERNEL_X + first + tap) * CHANNELS + c) * WIDTH) * value;
    }
  }
  UNROLLED(j, TILE_COLUMNS) sums[j] = tile[j];
}

FUNCTION void make_vector(const Epilogue epilogue, GLOBAL const float* ring, GLOBAL const float* packed,
                          const Piece piece, int y, int at, int lanes) {
  const Image image = TARGET;
  Window window = open_window(epilogue, 0, 0, at);
  ROLLED(across, CEIL_DIV(piece.columns, TILE_COLUMNS)) {
    const int x = across * TILE_COLUMNS, pixel = pixel_start(image, piece.sample, y, piece.left + x);
    vec tile[TILE_COLUMNS];
    sum_tile(tile, ring + across * (TILE_COLUMNS * STRIDE_X / UP_X) * PIXEL_FLOATS, packed + at * TAPS * CHANNELS, y);
    FOR_PIXELS(j, min(TILE_COLUMNS, piece.columns - x))
      consider(epilogue, &window, true, tile[j], pixel + j * FILTERS);
  }
  close_window(epilogue, window);
}

KERNEL grouped(IN(float) source, IN(float) packed, EPILOGUE_READS,
               OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Image image = TARGET;
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL float* ring = scratch + GROUP_ID * SCRATCH;
  FOR_TASKS(task, PATCHES * BLOCKS) {
    const Piece piece = piece_at(task / BLOCKS, task % BLOCKS);
    const Piece after = piece_at((task + 1) / BLOCKS, (task + 1) % BLOCKS);
    const Epilogue own = open_part(epilogue, task / BLOCKS, 0, piece.from, piece.vectors);
    stage_padding(ring, piece);
    for (int y = piece.top; y < piece.bottom; y++) {
      const bool is_last = y + 1 == piece.bottom;
      const Piece coming = is_last ? after : piece;
      const Row next_row = row_at(coming, is_last ? after.top : y + 1);
      stage_rows(ring, source, piece, row_at(piece, y));
      ROLLED(v, BLOCK) {
        const int at = piece.from + v * WIDTH;
        expect_source(source, coming, next_row, v);
        FOR_TARGET_SHARE(entry, image, coming, next_row, v) expect(epilogue, entry);
        if (v < piece.vectors) { WITH_LANES(make_vector, at, own, ring + v * LINE_PITCH, packed, piece, y) }
      }
    }
  }
}
