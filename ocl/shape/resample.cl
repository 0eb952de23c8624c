// Each pixel of `result`, (BATCH, ROWS, COLUMNS, CHANNELS), as a weighted sum of pixels of `source`, which has
// SOURCE_ROWS and SOURCE_COLUMNS. A step makes SPAN neighbouring vectors, which a GPU moves as one.
//
// For each result row, cells_y lists TAPS_Y source rows, ending early at a -1, and weights_y their weights. Columns
// are listed likewise. A pixel with no source gets FILLER.

#include "vectors.cl"

#define STEPS_PER_PIXEL (VECTORS(CHANNELS) / SPAN)
#define FOR_TAPS(tap, cells, line, count) \
  for (int tap = line * count; tap < (line + 1) * count && cells[tap] >= 0; tap++)

KERNEL resample(IN(float) source, IN(int) cells_y, IN(float) weights_y, IN(int) cells_x, IN(float) weights_x,
                OUT(float) result) {
  ALIGNED(float, source) ALIGNED(float, result)
  FOR_EACH(index, BATCH * ROWS * COLUMNS * STEPS_PER_PIXEL) {
    const uint pixel = (uint)index / STEPS_PER_PIXEL;
    const int at = (uint)index % STEPS_PER_PIXEL * SPAN * WIDTH;
    const int sample = pixel / (ROWS * COLUMNS), y = pixel / COLUMNS % ROWS, x = pixel % COLUMNS;
    vec sums[SPAN];
    UNROLLED(v, SPAN) sums[v] = cells_y[y * TAPS_Y] < 0 || cells_x[x * TAPS_X] < 0 ? FILLER : 0.0f;
    FOR_TAPS(i, cells_y, y, TAPS_Y) FOR_TAPS(j, cells_x, x, TAPS_X) {
      const int from = (sample * SOURCE_ROWS + cells_y[i]) * SOURCE_COLUMNS + cells_x[j];
      const float weight = weights_y[i] * weights_x[j];
      UNROLLED(v, SPAN) sums[v] += weight * load_row(source + from * CHANNELS, at + v * WIDTH, CHANNELS);
    }
    UNROLLED(v, SPAN) store_row(result + (int)pixel * CHANNELS, at + v * WIDTH, CHANNELS, sums[v]);
  }
}
