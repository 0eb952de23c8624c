// Flips or shifts each image of (batch, ROWS, COLUMNS, CHANNELS) at random. A work-group handles one image.
// With FLIP_Y or FLIP_X that axis is mirrored half the time. It moves by up to SHIFT_Y and SHIFT_X, and zeros come in.

#include "random/bits.cl"

// Along one axis, result cell i is source cell start + i * step.
typedef struct { int start, step; } Move;

FUNCTION Move draw_move(uint bits, bool training, int cells, bool flips, int most) {
  const int shift = training ? (int)((bits >> 1) % (2 * most + 1)) - most : 0;
  const bool mirrored = training && flips && (bits & 1);
  const Move move = {mirrored ? cells - 1 : BACKWARD ? -shift : shift, mirrored ? -1 : 1};
  return move;
}

KERNEL move(IN(float) source, IN(int) key, IN(int) live, OUT(float) result) {
  const uint image_key = mix_bits(key[0], live[2] + GROUP_ID);
  const Move down = draw_move(mix_bits(image_key, 0), live[1], ROWS, FLIP_Y, SHIFT_Y);
  const Move across = draw_move(mix_bits(image_key, 1), live[1], COLUMNS, FLIP_X, SHIFT_X);
  for (int pixel = LOCAL_ID; pixel < ROWS * COLUMNS; pixel += GROUP_SIZE) {
    const int y = down.start + pixel / COLUMNS * down.step, x = across.start + pixel % COLUMNS * across.step;
    const bool inside = y >= 0 && y < ROWS && x >= 0 && x < COLUMNS;
    for (int c = 0; c < CHANNELS; c++)
      result[(GROUP_ID * ROWS * COLUMNS + pixel) * CHANNELS + c] =
          inside ? source[((GROUP_ID * ROWS + y) * COLUMNS + x) * CHANNELS + c] : 0.0f;
  }
}
