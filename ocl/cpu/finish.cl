// Sends a band of finished sums from scratch memory through the epilogue.

#include "products/epilogue.cl"

// `sums` holds BAND_ROWS target rows from `top` on, and of each pixel `vectors` vectors from filter `from` on.
FUNCTION void finish(const Epilogue whole, GLOBAL const float* sums, int row_pitch, int pixel_pitch, int vectors,
                     int sample, int top, int group, int from) {
  const Image image = TARGET;
  const Epilogue epilogue = open_part(whole, sample * BANDS + top / BAND_ROWS, group * FILTERS, from, vectors);
  const int rows = max(1, image.pool_rows), columns = max(1, image.pool_columns);
  const int end = min(image.stored_rows, (top + BAND_ROWS) / rows);
  for (int window_y = top / rows; window_y < end; window_y++)
    ROLLED(window_x, image.stored_columns) for (int v = 0; v < vectors && from + v * WIDTH < FILTERS; v++) {
      const int stored = stored_pixel_start(image, sample, window_y, window_x);
      Window window = open_window(epilogue, stored, group * FILTERS, from + v * WIDTH);
      UNROLLED(i, rows) UNROLLED(j, columns) {
        const int y = window_y * rows + i, x = window_x * columns + j;
        if (is_in_image(image, y, x))
          consider(epilogue, &window, i == 0 && j == 0,
                   load(sums + (y - top) * row_pitch + x * pixel_pitch + v * WIDTH), pixel_start(image, sample, y, x));
      }
      close_window(epilogue, window);
    }
}
