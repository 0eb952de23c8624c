// The weight gradient of a correlation with UP == 1 whose delta is pooled: only the winners' source patches count.
//
// The samples' bands of BAND_ROWS stored rows are dealt into PARTS, which sum_parts adds up afterwards.
// A task is a SHARD of the filters of one group and part; `parts` is
// (PARTS, GROUPS, FILTERS, KERNEL_Y, KERNEL_X, LANES), with the channels on the lanes.
// A tile of it stays in registers while a filter's winners go by.

#include "cpu/stage.cl"
#include "cpu/tasks.cl"
#include "cpu/winners.cl"

#define SHARDS CEIL_DIV(FILTERS, SHARD)

// For one vector of filters and each stored pixel of a band: where the winner's patch starts in the staged source.
// For every 32 pixels: a word with a bit for each whose delta isn't zero.
FUNCTION void mark_winners(GLOBAL float* places, GLOBAL float* masks, const Image image, GLOBAL const float* values,
                           GLOBAL const int* offsets, int sample, int top, int first, int at) {
  const int pixels = min(BAND_ROWS, image.stored_rows - top) * image.stored_columns;
  const int start = stored_pixel_start(image, sample, top, 0) + first;
  ROLLED(word, 2 * PAIRS(BAND_ROWS * image.stored_columns)) {
    ivec bits = 0;
    for (int pixel = 32 * word; pixel < min(pixels, 32 * word + 32); pixel++) {
      const int y = pixel / image.stored_columns * image.pool_rows;
      const int x = pixel % image.stored_columns * image.pool_columns;
      const int corner = pixel_start(image, sample, top * image.pool_rows + y, x) + first + at;
      const int stored = start + pixel * image.channels;
      const ivec inside = load_row_ints(offsets + stored, at, FILTERS) - (corner + LANE_NUMBERS);
      ivec place = y * STRIDE_Y * PITCH + x * STRIDE_X * LANES;
      UNROLLED(i, image.pool_rows) UNROLLED(j, min(image.pool_columns, image.columns))
        place += (inside == pixel_start(image, 0, i, j)) & (ivec)(i * STRIDE_Y * PITCH + j * STRIDE_X * LANES);
      store(places + pixel * WIDTH, as_vec(place));
      bits |= (load_row(values + stored, at, FILTERS) != 0.0f) & (ivec)(1 << pixel % 32);
    }
    store(masks + word * WIDTH, as_vec(bits));
  }
}

KERNEL weight_gradient_by_offsets(IN(float) source, IN(int) source_offsets, IN(float) delta, IN(int) delta_offsets,
                                  OUT(int) counter, OUT(float) parts, OUT(float) scratch) {
  const Image source_image = SOURCE, image = TARGET;
  GLOBAL float* staged = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* places = staged + STAGED_ROWS * PITCH;
  GLOBAL float* masks = places + BAND_ROWS * image.stored_columns * WIDTH;
  const int bands = BATCH * BANDS, bands_per_part = CEIL_DIV(BATCH * BANDS, PARTS);
  FOR_TASKS(task, PARTS * GROUPS * SHARDS) {
    const int part = task / (GROUPS * SHARDS), group = task / SHARDS % GROUPS;
    const int from = task % SHARDS * SHARD, end = min(FILTERS, from + SHARD);
    GLOBAL float* sums = parts + (part * GROUPS + group) * FILTERS * PATCH_FLOATS;
    clear(sums + from * PATCH_FLOATS, (end - from) * PATCH_FLOATS);
    for (int band = part * bands_per_part; band < min(bands, (part + 1) * bands_per_part); band++) {
      const int sample = band / BANDS, top = band % BANDS * BAND_ROWS;
      const Patch patch = {top * image.pool_rows * STRIDE_Y - PADDING_Y, -PADDING_X, STAGED_ROWS, PITCH / LANES,
                           group * CHANNELS, 0, CHANNELS, LANES};
      stage(staged, source_image, source, source_offsets, sample, patch);
      for (int f = from; f < end; f++) {
        const int lane = f % WIDTH;
        if (lane == 0 || (SHARD % WIDTH != 0 && f == from))
          mark_winners(places, masks, image, delta, delta_offsets, sample, top, group * FILTERS, f - lane);
        GLOBAL const float* values = delta + stored_pixel_start(image, sample, top, 0) + group * FILTERS + f;
        FOR_PATCH_TILES(ky, kx, at) {
          GLOBAL float* kept = sums + f * PATCH_FLOATS + IN_PATCH(ky, kx, at);
          vec tile[TILE_Y][TILE_X][TILE_VECTORS];
          FOR_TILE(i, j, v) tile[i][j][v] = load(kept + IN_PATCH(i, j, v * WIDTH));
          ROLLED(pair, PAIRS(BAND_ROWS * image.stored_columns))
            FOR_BITS(pixel, masks[2 * pair * WIDTH + lane], masks[(2 * pair + 1) * WIDTH + lane], pair) {
              GLOBAL const float* pixels = staged + as_int(places[pixel * WIDTH + lane]) + IN_IMAGE(ky, kx, at);
              const float value = values[pixel * image.channels];
              FOR_TILE(i, j, v) tile[i][j][v] += value * load(pixels + IN_IMAGE(i, j, v * WIDTH));
            }
          FOR_TILE(i, j, v) store(kept + IN_PATCH(i, j, v * WIDTH), tile[i][j][v]);
        }
      }
    }
  }
}
