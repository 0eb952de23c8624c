// Each pixel of `result`, (BATCH, ROWS, COLUMNS, CHANNELS), as a weighted sum of pixels of `source`, which has
// SOURCE_ROWS and SOURCE_COLUMNS. A step makes one vector.
//
// For each result row, cells_y lists TAPS_Y source rows, ending early at a -1, and weights_y their weights. Columns
// are listed likewise. A pixel with no source gets FILLER.

#include "vectors.cl"

#define FOR_TAPS(tap, cells, line, count) \
  for (int tap = line * count; tap < (line + 1) * count && cells[tap] >= 0; tap++)

KERNEL resample(IN(float) source, IN(int) cells_y, IN(float) weights_y, IN(int) cells_x, IN(float) weights_x,
                OUT(float) result) {
  FOR_EACH(index, BATCH * ROWS * COLUMNS * VECTORS(CHANNELS)) {
    const int pixel = index / VECTORS(CHANNELS), at = index % VECTORS(CHANNELS) * WIDTH;
    const int sample = pixel / (ROWS * COLUMNS), y = pixel / COLUMNS % ROWS, x = pixel % COLUMNS;
    vec sum = cells_y[y * TAPS_Y] < 0 || cells_x[x * TAPS_X] < 0 ? FILLER : 0.0f;
    FOR_TAPS(i, cells_y, y, TAPS_Y) FOR_TAPS(j, cells_x, x, TAPS_X) {
      const int from = (sample * SOURCE_ROWS + cells_y[i]) * SOURCE_COLUMNS + cells_x[j];
      sum += weights_y[i] * weights_x[j] * load_row(source + from * CHANNELS, at, CHANNELS);
    }
    store_row(result + pixel * CHANNELS, at, CHANNELS, sum);
  }
}
