// The weight gradient of grouped.cl's correlation, with UP == 1. See grouped_rows.cl.
//
// The patches are dealt into PARTS, which sum_parts adds up afterwards. A task is one block of one part. Its work-item
// runs tiles of one vector of TILE_RUNS runs of taps over each row, TILE_COLUMNS at a time.
// `parts` is (PARTS, vectors, KERNEL_Y, KERNEL_X, CHANNELS, WIDTH). A row of zeros follows the ring.

#include "cpu/grouped_rows.cl"

#define FIRST_PATCH(part) ((int)((long)(part) * PATCHES / PARTS))
#define RUNS (KERNEL_Y * RUNS_ACROSS)
#define FOR_RUNS(i, pass) UNROLLED(i, TILE_RUNS) if (pass * TILE_RUNS + i < RUNS)

// `rows` are the staged ones under the kernel's, and `start` is the row's first entry of `delta`.
FUNCTION void add_pixels(vec tile[TILE_RUNS][RUN_TAPS], GLOBAL const float** rows, GLOBAL const float* delta, int start,
                         long x, int count, int pass, int c, int lanes) {
  const Image image = TARGET;
  vec deltas[TILE_COLUMNS];
  UNROLLED(j, count) deltas[j] = load_entries(image, delta, start + (x + j) * FILTERS, 0, lanes);
  FOR_RUNS(i, pass) {
    const int run = pass * TILE_RUNS + i, first = run % RUNS_ACROSS * RUN_TAPS;
    FOR_PLACES(place, count, first) {
      const vec value = dealt(rows[run / RUNS_ACROSS] + (x * STRIDE_X + place + first * DILATION_X) * PIXEL_FLOATS, c);
      FOR_MEETINGS(tap, j, place, count, first) tile[i][tap] += deltas[j] * value;
    }
  }
}

FUNCTION void add_vector(GLOBAL float* sums, GLOBAL const float* ring, GLOBAL const float* zeros,
                         GLOBAL const float* delta, const Piece piece, int y, int at, int lanes) {
  const Image image = TARGET;
  const int start = pixel_start(image, piece.sample, y, piece.left) + at, tiles = piece.columns / TILE_COLUMNS;
  GLOBAL const float* rows[KERNEL_Y];
  UNROLLED(ky, KERNEL_Y) rows[ky] = staged_row(y, ky) < 0 ? zeros : ring + staged_row(y, ky);
  UNROLLED(c, CHANNELS) UNROLLED(pass, CEIL_DIV(RUNS, TILE_RUNS)) {
    vec tile[TILE_RUNS][RUN_TAPS];
    FOR_RUNS(i, pass) UNROLLED(tap, RUN_TAPS) tile[i][tap] = 0.0f;
    ROLLED(across, tiles) add_pixels(tile, rows, delta, start, across * TILE_COLUMNS, TILE_COLUMNS, pass, c, lanes);
    if (piece.columns % TILE_COLUMNS)
      add_pixels(tile, rows, delta, start, tiles * TILE_COLUMNS, image.columns % TILE_COLUMNS, pass, c, lanes);
    FOR_RUNS(i, pass) UNROLLED(tap, RUN_TAPS) {
      const int run = pass * TILE_RUNS + i, kx = run % RUNS_ACROSS * RUN_TAPS + tap;
      GLOBAL float* sum = sums + ((run / RUNS_ACROSS * KERNEL_X + kx) * CHANNELS + c) * WIDTH;
      if (kx < KERNEL_X) store(sum, load(sum) + tile[i][tap]);
    }
  }
}

KERNEL grouped_gradient(IN(float) source, IN(int) source_offsets, IN(float) delta, IN(int) delta_offsets,
                        OUT(int) counter, OUT(float) parts, OUT(float) scratch) {
  const Image image = TARGET;
  GLOBAL float* ring = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* zeros = ring + RING_ROWS * RING_PITCH;
  clear(zeros, LINE_PITCH);
  FOR_TASKS(task, PARTS * BLOCKS) {
    const int part = task / BLOCKS, block = task % BLOCKS, end = FIRST_PATCH(part + 1);
    GLOBAL float* sums = parts + (part * VECTORS(FILTERS) + block * BLOCK) * TAPS * CHANNELS * WIDTH;
    clear(sums, min(BLOCK, VECTORS(FILTERS) - block * BLOCK) * TAPS * CHANNELS * WIDTH);
    for (int patch = FIRST_PATCH(part); patch < end; patch++) {
      const Piece piece = piece_at(patch, block);
      const Piece after = patch + 1 < end ? piece_at(patch + 1, block)
                                          : piece_at(FIRST_PATCH((task + 1) / BLOCKS), (task + 1) % BLOCKS);
      stage_padding(ring, piece);
      for (int y = piece.top; y < piece.bottom; y++) {
        const bool is_last = y + 1 == piece.bottom;
        const Piece coming = is_last ? after : piece;
        const Row next_row = row_at(coming, is_last ? after.top : y + 1);
        stage_rows(ring, source, piece, row_at(piece, y));
        ROLLED(v, BLOCK) {
          const int at = piece.from + v * WIDTH;
          GLOBAL float* own = sums + v * TAPS * CHANNELS * WIDTH;
          expect_source(source, coming, next_row, v);
          if (!image.narrow) FOR_TARGET_SHARE(entry, image, coming, next_row, v) prefetch(delta + entry, 1);
          if (v < piece.vectors) { WITH_LANES(add_vector, at, own, ring + v * LINE_PITCH, zeros, delta, piece, y) }
        }
      }
    }
  }
}
