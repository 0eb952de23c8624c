// A 3×3 correlation with no stride or dilation, by Winograd's F(2×2, 3×3): 16 multiplies for 4 pixels, not 36.
// Its factors are 1 and 1/2, so small integers stay exact and their ties stay ties.
//
// A task is a band of BAND_ROWS target rows of one sample and group, and one of SHARES of the filters' blocks. The band
// is cut into squares of 2×2 pixels. CHUNK of them at a time get their 4×4 source pixels transformed, are multiplied at
// each of the 16 points in register tiles of TILE_SQUARES, and are transformed back.
// `packed` is (GROUPS, BLOCKS, 16, CHANNELS, LANES), from winograd_weights.cl.

#include "cpu/finish.cl"
#include "cpu/stage.cl"
#include "cpu/tasks.cl"
#include "cpu/winograd_points.cl"

#define LANES (TILE_VECTORS * WIDTH)
#define DEPTH (VECTORS(CHANNELS) * WIDTH)
#define STAGED_COLUMNS (2 * SQUARES_ACROSS + 2)
#define OWN_BLOCKS (BLOCKS / SHARES)
#define SUMS_PITCH (2 * SQUARES_ACROSS * OWN_BLOCKS * LANES)
// One more vector keeps the 16 points from falling into the same cache sets.
#define INPUT_POINT (CHUNK * DEPTH + WIDTH)
#define PRODUCT_POINT (CHUNK * LANES + WIDTH)

FUNCTION void multiply_point(GLOBAL float* products, GLOBAL const float* inputs, GLOBAL const float* weights) {
  vec tile[TILE_SQUARES][TILE_VECTORS];
  UNROLLED(i, TILE_SQUARES) UNROLLED(v, TILE_VECTORS) tile[i][v] = 0.0f;
  ROLLED(c, CHANNELS) {
    vec weight[TILE_VECTORS];
    UNROLLED(v, TILE_VECTORS) weight[v] = load(weights + v * WIDTH);
    UNROLLED(i, TILE_SQUARES) UNROLLED(v, TILE_VECTORS) tile[i][v] += inputs[i * DEPTH] * weight[v];
    inputs++;
    weights += LANES;
  }
  UNROLLED(i, TILE_SQUARES) UNROLLED(v, TILE_VECTORS) store(products + i * LANES + v * WIDTH, tile[i][v]);
}

FUNCTION void transform_output(GLOBAL float* sums, GLOBAL const float* points) {
  vec rows[2][4];
  UNROLLED(x, 4) {
    const vec b = load(points + (4 + x) * PRODUCT_POINT), c = load(points + (8 + x) * PRODUCT_POINT);
    rows[0][x] = load(points + x * PRODUCT_POINT) + b + c;
    rows[1][x] = b - c - load(points + (12 + x) * PRODUCT_POINT);
  }
  UNROLLED(y, 2) {
    store(sums + y * SUMS_PITCH, rows[y][0] + rows[y][1] + rows[y][2]);
    store(sums + y * SUMS_PITCH + OWN_BLOCKS * LANES, rows[y][1] - rows[y][2] - rows[y][3]);
  }
}

KERNEL winograd(IN(float) source, IN(int) source_offsets, IN(float) packed, EPILOGUE_READS,
                OUT(int) counter, EPILOGUE_WRITES, OUT(float) scratch) {
  const Image source_image = SOURCE, target_image = TARGET;
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  GLOBAL float* sums = scratch + GROUP_ID * SCRATCH;
  GLOBAL float* inputs = sums + BAND_ROWS * SUMS_PITCH;
  GLOBAL float* products = inputs + 16 * INPUT_POINT;
  GLOBAL float* staged = products + 16 * PRODUCT_POINT;
  FOR_TASKS(task) {
    const int band = task / SHARES, first_block = task % SHARES * OWN_BLOCKS;
    const int sample = band / (GROUPS * BANDS), group = band / BANDS % GROUPS, top = band % BANDS * BAND_ROWS;
    const int squares = CEIL_DIV(min(BAND_ROWS, target_image.rows - top), 2) * SQUARES_ACROSS;
    const Patch patch = {top - PADDING_Y, -PADDING_X, BAND_ROWS + 2, STAGED_COLUMNS,
                         group * CHANNELS, 0, CHANNELS, DEPTH};
    stage(staged, source_image, source, source_offsets, sample, patch);
    for (int first = 0; first < squares; first += CHUNK) {
      const int count = min(CHUNK, squares - first), tiles = CHUNK > TILE_SQUARES ? CEIL_DIV(count, TILE_SQUARES) : 1;
      // A last tile that isn't full repeats a square, so that it multiplies nothing stale.
      ROLLED(i, tiles * TILE_SQUARES) ROLLED(v, DEPTH / WIDTH) {
        const int square = min(first + i, squares - 1);
        const int y = square / SQUARES_ACROSS * 2, x = square % SQUARES_ACROSS * 2;
        transform_input(inputs + i * DEPTH + v * WIDTH, INPUT_POINT,
                        staged + (y * STAGED_COLUMNS + x) * DEPTH + v * WIDTH, STAGED_COLUMNS * DEPTH, DEPTH);
      }
      ROLLED(block, OWN_BLOCKS) {
        GLOBAL const float* weights = packed + (group * BLOCKS + first_block + block) * 16 * CHANNELS * LANES;
        ROLLED(point, 16) ROLLED(tile, tiles)
          multiply_point(products + point * PRODUCT_POINT + tile * TILE_SQUARES * LANES,
                         inputs + point * INPUT_POINT + tile * TILE_SQUARES * DEPTH,
                         weights + point * CHANNELS * LANES);
        ROLLED(i, count) UNROLLED(v, TILE_VECTORS) {
          const int y = (first + i) / SQUARES_ACROSS * 2, x = (first + i) % SQUARES_ACROSS * 2;
          transform_output(sums + y * SUMS_PITCH + (x * OWN_BLOCKS + block) * LANES + v * WIDTH,
                           products + i * LANES + v * WIDTH);
        }
      }
    }
    finish(epilogue, sums, SUMS_PITCH, OWN_BLOCKS * LANES, OWN_BLOCKS * TILE_VECTORS, sample, top, group,
           first_block * LANES);
  }
}
