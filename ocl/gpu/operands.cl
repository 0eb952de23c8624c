// What the products in GPU shapes have in common before they define their operands: see gpu/tiles.cl.

#include "products/epilogue.cl"

// One matrix product among the launch's PROBLEMS. `k_size` may be less than K_SIZE.
typedef struct {
  GLOBAL const float *left, *right;
  GLOBAL const int *left_offsets, *right_offsets;
  int k_size, group, phase_y, phase_x;
  GLOBAL const int* live;
} Problem;

#define WEIGHT_AT(group, ky, kx, channel, filter) \
  (FIRST_WEIGHT + (group) * GROUP_STEP + (ky) * Y_STEP + (kx) * X_STEP + \
   (channel) * CHANNEL_STEP + (filter) * FILTER_STEP)

// A run is 1 number, or 4 that lie side by side at an aligned address and load as one.
FUNCTION void load_run(float* run, GLOBAL const float* from, int length) {
  if (length == 4) {
    const float4 four = *(GLOBAL const float4*)from;
    run[0] = four.x, run[1] = four.y, run[2] = four.z, run[3] = four.w;
  } else {
    run[0] = *from;
  }
}

// A run of channels of one pixel. Outside the image, `run` keeps the zeros that it came with.
FUNCTION void load_channels(float* run, int length, const Image image, GLOBAL const float* values,
                            GLOBAL const int* offsets, int sample, int y, int x, int channel) {
  if (y < 0 || y >= image.rows || x < 0 || x >= image.columns) return;
  const int start = pixel_start(image, sample, y, x) + channel;
  if (image.pool_rows == 0) {
    load_run(run, values + start, length);
    return;
  }
  const int window = window_start(image, sample, y, x);
  if (window < 0) return;
  load_run(run, values + window + channel, length);
  GLOBAL const int* chosen = offsets + window + channel;
  if (length == 4) {
    const int4 four = *(GLOBAL const int4*)chosen;
    const int picks[4] = {four.x, four.y, four.z, four.w};
    UNROLLED(i, 4) if (picks[i] != start + i) run[i] = 0.0f;
  } else if (*chosen != start) {
    run[0] = 0.0f;
  }
}
