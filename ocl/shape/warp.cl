// Resamples each image of (BATCH, ROWS, COLUMNS, CHANNELS) bilinearly, by its own affine map.
//
// `maps` is (BATCH, 2, 3): from a result's (row, column, 1) to the source's row and column, all counted from the centre.
// With ZEROS, what lies outside is zero, and otherwise the nearest pixel. A step makes WIDTH neighbouring pixels: their
// places and weights in one vector, and then each pixel's channels.

#include "vectors.cl"

#define STEPS_PER_ROW VECTORS(COLUMNS)

#if WIDTH > 1
typedef float4 Colour __attribute__((aligned(4)));
#endif

// Along one axis, the two cells that each place lies between, and their weights.
typedef struct { Floats cell[2], weight[2]; } Taps;

FUNCTION void find_taps(Taps* taps, vec place, int cells) {
  const vec first = floor(place), fraction = place - first;
  UNROLLED(tap, 2) {
    // A NaN takes the first cell.
    const vec cell = first + (float)tap, inside = cell > 0.0f ? cell : (vec)0.0f;
    const vec nearest = inside < cells - 1.0f ? inside : (vec)(cells - 1.0f), weight = tap ? fraction : 1.0f - fraction;
    taps->cell[tap].all = nearest;
    taps->weight[tap].all = ZEROS ? (nearest == cell ? weight : (vec)0.0f) : weight;
  }
}

KERNEL warp(IN(float) source, IN(float) maps, OUT(float) result) {
  Floats lanes;
  UNROLLED(lane, WIDTH) lanes.lane[lane] = lane;
  FOR_EACH(step, BATCH * ROWS * STEPS_PER_ROW) {
    const int line = (uint)step / STEPS_PER_ROW, first = (uint)step % STEPS_PER_ROW * WIDTH, sample = (uint)line / ROWS;
    GLOBAL const float *map = maps + 6 * sample, *image = source + sample * (ROWS * COLUMNS * CHANNELS);
    const float middle_y = (ROWS - 1) * 0.5f, middle_x = (COLUMNS - 1) * 0.5f, y = line - sample * ROWS - middle_y;
    const vec x = lanes.all + (first - middle_x);
    Taps down, across;
    find_taps(&down, map[0] * y + map[1] * x + map[2] + middle_y, ROWS);
    find_taps(&across, map[3] * y + map[4] * x + map[5] + middle_x, COLUMNS);
    int starts[4][WIDTH];
    Floats weights[4];
    UNROLLED(corner, 4) {
      weights[corner].all = down.weight[corner / 2].all * across.weight[corner % 2].all;
      UNROLLED(lane, WIDTH)
        starts[corner][lane] =
            ((int)down.cell[corner / 2].lane[lane] * COLUMNS + (int)across.cell[corner % 2].lane[lane]) * CHANNELS;
    }
    GLOBAL float* to = result + (line * COLUMNS + first) * CHANNELS;
#if CHANNELS == 3 && WIDTH > 1
    // Colours load as four numbers, wherever another image follows to hold the fourth.
    if (sample < BATCH - 1) {
      ROLLED(lane, min(WIDTH, COLUMNS - first)) {
        float4 sum = 0.0f;
        UNROLLED(corner, 4)
          sum += weights[corner].lane[lane] * *(GLOBAL const Colour*)(image + starts[corner][lane]);
        to[3 * lane] = sum.x, to[3 * lane + 1] = sum.y, to[3 * lane + 2] = sum.z;
      }
      continue;
    }
#endif
    ROLLED(lane, min(WIDTH, COLUMNS - first)) for (int at = 0; at < CHANNELS; at += WIDTH) {
      vec sum = 0.0f;
      UNROLLED(corner, 4) sum += weights[corner].lane[lane] * load_row(image + starts[corner][lane], at, CHANNELS);
      store_row(to + lane * CHANNELS, at, CHANNELS, sum);
    }
  }
}
