// A 3×3 or 5×5 correlation with no stride or dilation, by Winograd's algorithm. See winograd_points.cl.
//
// A task is a run of chunks of up to CHUNK squares, of one group, and one shard of the filters' blocks. Its
// work-item transforms a chunk's source pixels. Then, for each block, it multiplies at each point in register tiles of
// TILE_SQUARES, and transforms the products back. A pool's windows must tile the squares.
//
// If PACKED, `weights` is (GROUPS, BLOCKS, POINTS, CHANNELS, LANES), from winograd_weights.cl. But large weights that
// few squares use would only go out to memory and back. The work-item transforms those itself, by SLICEs of channels.

#include "cpu/blocks.cl"
#include "cpu/tasks.cl"
#include "cpu/winograd_squares.cl"
#include "products/epilogue.cl"
#if !PACKED
#include "cpu/winograd_plain.cl"
#include "cpu/winograd_taps.cl"
#endif

#define SQUARES (BATCH * SQUARES_PER_SAMPLE)
#define TILES (CHUNK / TILE_SQUARES)
#define SLICES CEIL_DIV(CHANNELS, SLICE)
// Odd numbers of vectors keep the squares, and the points, from falling into the same cache sets.
#define ODD(floats) (((floats) / WIDTH | 1) * WIDTH)
#define INPUT_PITCH (SLICE < 128 ? SLICE : ODD(SLICE))
#define INPUT_POINT ODD(CHUNK * INPUT_PITCH)
#define PRODUCT_POINT ODD(CHUNK * LANES)
#define WEIGHT_POINT (PACKED ? CHANNELS * LANES : ODD(SLICE * LANES))

// Each step prefetches `ahead` floats of the next point's weights.
FUNCTION void multiply_point(GLOBAL float* products, GLOBAL const float* inputs, GLOBAL const float* weights,
                             GLOBAL const float* coming, int ahead, int slice, int vectors) {
  const int channels = CHANNELS % SLICE ? min(SLICE, CHANNELS - slice * SLICE) : SLICE;
  vec tile[TILE_SQUARES][TILE_VECTORS];
  UNROLLED(i, TILE_SQUARES) UNROLLED(v, TILE_VECTORS) tile[i][v] = 0.0f;
  _Pragma("unroll 2") for (long c = 0; c < channels; c++) {
    vec weight[TILE_VECTORS];
    UNROLLED(v, TILE_VECTORS) weight[v] = load(weights + c * LANES + v * WIDTH);
    if (STREAMING) prefetch(coming + c * ahead, 1);
    UNROLLED(i, TILE_SQUARES) FOR_OWN_VECTORS(v) tile[i][v] += inputs[i * INPUT_PITCH + c] * weight[v];
  }
  if (slice) UNROLLED(i, TILE_SQUARES) FOR_OWN_VECTORS(v) tile[i][v] += load(products + i * LANES + v * WIDTH);
  UNROLLED(i, TILE_SQUARES) FOR_OWN_VECTORS(v) store(products + i * LANES + v * WIDTH, tile[i][v]);
}

FUNCTION void finish_square(const Epilogue epilogue, GLOBAL const float* products,
    const Place place, int group, int at) {
  const Image image = TARGET;
  const int rows = max(1, image.pool_rows), columns = max(1, image.pool_columns);
  vec square[POINTS], sums[SIDE][SIDE];
  UNROLLED(i, POINTS) square[i] = load(products + i * PRODUCT_POINT);
  collect(square, SIDE);
  UNROLLED(y, SIDE) UNROLLED(x, SIDE) sums[y][x] = square[y * SPAN + x];
  if (!image.pool_rows) {
    Window window = open_window(epilogue, 0, group * FILTERS, at);
    ROLLED(y, min(SIDE, image.rows - place.y)) UNROLLED(x, SIDE)
      if (x <= (image.columns - 1) % SIDE || place.x + x < image.columns)
        consider(epilogue, &window, true, sums[y][x], pixel_start(image, place.sample, place.y + y, place.x + x));
    close_window(epilogue, window);
  } else ROLLED(down, SIDE / rows) UNROLLED(across, SIDE / columns) {
    const int window_y = place.y / rows + down, window_x = place.x / columns + across;
    if (window_y >= image.stored_rows || window_x >= image.stored_columns) continue;
    Window window =
        open_window(epilogue, stored_pixel_start(image, place.sample, window_y, window_x), group * FILTERS, at);
    UNROLLED(i, rows) UNROLLED(j, columns) {
      const int y = window_y * rows + i, x = window_x * columns + j;
      if (is_in_image(image, y, x))
        consider(epilogue, &window, i == 0 && j == 0, sums[down * rows + i][across * columns + j],
                 pixel_start(image, place.sample, y, x));
    }
    close_window(epilogue, window);
  }
}

KERNEL winograd(IN(float) source, IN(int) source_offsets, IN(float) weights, EPILOGUE_READS,
                OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Image source_image = SOURCE, target_image = TARGET;
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL float* inputs = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* products = inputs + SLICES * POINTS * INPUT_POINT;
  GLOBAL float* transformed = products + POINTS * PRODUCT_POINT;
  GLOBAL float* staged = transformed + (PACKED ? 0 : POINTS * WEIGHT_POINT);
  const int per_worker = (long)SQUARES * GROUPS * BLOCKS / (GROUP_COUNT * TILE_SQUARES);
  const int longest = clamp(per_worker, 1, TILES) * TILE_SQUARES;
  const int chunk = CEIL_DIV(CEIL_DIV(SQUARES, CEIL_DIV(SQUARES, longest)), TILE_SQUARES) * TILE_SQUARES;
  const int run = chunk * max(1, min(LONGEST_RUN, SQUARES / (chunk * 8 * GROUP_COUNT))), runs = CEIL_DIV(SQUARES, run);
  const int shards = ARE_PLENTY(runs * GROUPS) ? 1 : MOST_SHARDS, own_blocks = BLOCKS / shards;
  FOR_TASKS(task, runs * GROUPS * shards) {
    const int start = task / (GROUPS * shards) * run, group = task / shards % GROUPS;
    const int first_block = task % shards * own_blocks;
    for (int first = start; first < min(SQUARES, start + run); first += chunk) {
      const int count = min(chunk, SQUARES - first), tiles = TILES > 1 ? CEIL_DIV(count, TILE_SQUARES) : 1;
      const int ahead = min(16, CEIL_DIV(LANES, tiles));
      ROLLED(own_block, own_blocks) {
        const int block = first_block + own_block, vectors = block < BLOCKS - 1 ? TILE_VECTORS : LAST_VECTORS;
        ROLLED(slice, SLICES) {
          GLOBAL float* own_inputs = inputs + slice * POINTS * INPUT_POINT;
          // A last tile that isn't full repeats a square, so that it multiplies nothing stale.
          if (own_block == 0) ROLLED(i, tiles * TILE_SQUARES) {
            const Place place = place_of(min(first + i, SQUARES - 1));
            const Patch patch = {place.y - PADDING_Y, place.x - PADDING_X, SPAN, SPAN,
                                 group * CHANNELS, slice * SLICE, CHANNELS, SLICE};
            transform_patch(own_inputs + i * INPUT_PITCH, INPUT_POINT, staged, source_image, source, source_offsets,
                            place.sample, patch);
          }
#if PACKED
          GLOBAL const float* points = weights + (group * BLOCKS + block) * POINTS * WEIGHT_POINT;
#else
          GLOBAL const float* points = transformed;
          ROLLED(v, vectors) for (int c = 0; c < min(SLICE, CHANNELS - slice * SLICE); c += WIDTH)
            transform_taps(transformed + c * LANES + v * WIDTH, WEIGHT_POINT, weights, group * BLOCKS + block, v,
                           slice * SLICE + c);
#endif
          ROLLED(point, POINTS) {
            const bool is_last = slice == SLICES - 1;
            const int next_from = is_last ? 0 : (slice + 1) * SLICE;
#if !PACKED
            expect_slice(weights, group * BLOCKS + block + is_last, next_from, point);
#endif
            if (is_last) FOR_SHARE(line, count * LINES_OF(LANES), point, POINTS) {
              const int entry = line_start(target_image, first, line, LINES_OF(LANES), 0) + group * FILTERS;
              FOR_PIXELS(target_image, pixel) expect(epilogue, entry + block * LANES + pixel);
            }
            if (own_block == (is_last ? own_blocks - 1 : 0))
              expect_squares(source_image, source + group * CHANNELS + next_from, first + is_last * chunk, count,
                             NEW_PIXELS, SLICE, point);
            ROLLED(tile, tiles) {
              GLOBAL const float* own_weights = points + point * WEIGHT_POINT;
              WITH_VECTORS(multiply_point, block, products + point * PRODUCT_POINT + tile * TILE_SQUARES * LANES,
                           own_inputs + point * INPUT_POINT + tile * TILE_SQUARES * INPUT_PITCH, own_weights,
                           own_weights + WEIGHT_POINT + CHANNELS * tile * ahead, ahead, slice)
            }
          }
        }
        Epilogue own = epilogue;
        ROLLED(i, count) {
          // Totals have a part for each tile, since the chunks depend on the cores.
          if (i % TILE_SQUARES == 0)
            own = open_part(epilogue, (first + i) / TILE_SQUARES, group * FILTERS, block * LANES, TILE_VECTORS);
          const Place place = place_of(first + i);
          ROLLED(v, vectors)
            finish_square(own, products + i * LANES + v * WIDTH, place, group, block * LANES + v * WIDTH);
        }
      }
    }
  }
}
