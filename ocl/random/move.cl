// Flips or shifts each image of (batch, ROWS, COLUMNS, CHANNELS), by its key. PIECES work-groups share an image.
// With FLIP_Y or FLIP_X that axis is mirrored half the time. It moves by up to SHIFT_Y and SHIFT_X, and zeros come in.

#include "random/bits.cl"

// Along one axis, result cell i is source cell start + i * step.
typedef struct { int start, step; } Move;

FUNCTION Move draw_move(uint bits, int cells, bool flips, int most) {
  const int shift = (int)((bits >> 1) % (2 * most + 1)) - most;
  const bool mirrored = flips && (bits & 1);
  const Move move = {mirrored ? cells - 1 : BACKWARD ? -shift : shift, mirrored ? -1 : 1};
  return move;
}

KERNEL move(IN(float) source, IN(int) keys, OUT(float) result) {
  const int image = GROUP_ID / PIECES;
  const uint image_key = keys[image];
  const Move down = draw_move(mix_bits(image_key, 0), ROWS, FLIP_Y, SHIFT_Y);
  const Move across = draw_move(mix_bits(image_key, 1), COLUMNS, FLIP_X, SHIFT_X);
#if CPU_SHAPES
  // Whole rows, in loops that the compiler makes vectors of.
  for (int row = 0; row < ROWS; row++) {
    const int y = down.start + row * down.step, length = COLUMNS * CHANNELS, shift = across.start * CHANNELS;
    GLOBAL const float* from = source + (image * ROWS + min(max(y, 0), ROWS - 1)) * length;
    GLOBAL float* to = result + (image * ROWS + row) * length;
    if (y < 0 || y >= ROWS)
      for (int at = 0; at < length; at++) to[at] = 0.0f;
    else if (across.step < 0)
      for (int x = 0; x < COLUMNS; x++)
        for (int c = 0; c < CHANNELS; c++) to[x * CHANNELS + c] = from[(COLUMNS - 1 - x) * CHANNELS + c];
    else
      for (int at = 0; at < length; at++) to[at] = !SHIFT_X || (uint)(at + shift) < length ? from[at + shift] : 0.0f;
  }
#else
  for (int pixel = GROUP_ID % PIECES * GROUP_SIZE + LOCAL_ID; pixel < ROWS * COLUMNS; pixel += PIECES * GROUP_SIZE) {
    const int y = down.start + pixel / COLUMNS * down.step, x = across.start + pixel % COLUMNS * across.step;
    const bool inside = y >= 0 && y < ROWS && x >= 0 && x < COLUMNS;
    for (int c = 0; c < CHANNELS; c++)
      result[(image * ROWS * COLUMNS + pixel) * CHANNELS + c] =
          inside ? source[((image * ROWS + y) * COLUMNS + x) * CHANNELS + c] : 0.0f;
  }
#endif
}
