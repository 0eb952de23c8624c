// The operands of the products in GPU shapes: PROBLEMS matrix products of (ROWS, K_SIZE) by (K_SIZE, FILTERS).
//
// gpu/matmul.cl, gpu/correlate.cl and gpu/weight_gradient.cl each say what the matrices are, by defining the four
// functions that are declared here. An operand may be NARROW, in bfloat16, or POOLED, as in products/image.cl. It
// loads in runs of LEFT_RUN entries, along K if LEFT_ALONG_K and else along its rows; likewise for the right one.

#include "narrow.cl"
#include "products/epilogue.cl"

#define OPERAND_PARAMETERS IN(float) left, IN(int) left_offsets, IN(float) right, IN(int) right_offsets
#define OPERANDS {left, right, left_offsets, right_offsets, ROWS, K_SIZE, 0, 0, 0}
#define PART_AT(split, index, row, column) ((((split) * PROBLEMS + (index)) * ROWS + (row)) * FILTERS + (column))

// Products round their own operands, which may come as whole floats. A `?:` would make floats of integers.
#if IN_TF32
#define rounded(x) round_to_tf32(x)
#elif IN_BFLOAT16
#define rounded(x) round_to_bfloat16(x)
#else
#define rounded(x) (x)
#endif

// One of the products. It needs no sums past `rows`, and `k_size` may be less than K_SIZE.
typedef struct {
  GLOBAL const float *left, *right;
  GLOBAL const int *left_offsets, *right_offsets;
  int rows, k_size, group, phase_y, phase_x;
  GLOBAL const int* live;
} Problem;

// Where an entry lies, unless it is zero. That of a pooled operand is zero too, unless its offset names `cell`.
typedef struct { bool exists; uint at; int cell; } Place;

FUNCTION Problem set_up(Problem problem, int index, GLOBAL const int* live);
// Unsigned indices are cheaper to divide. `k` may lie past the end, and then nobody uses the place. Unless the operand
// is pooled, `at` must be the sum of a part from the row or column and a part from `k`.
FUNCTION Place left_place(const Problem problem, uint row, uint k);
FUNCTION Place right_place(const Problem problem, uint column, uint k);
// Takes the WINDOW sums from this row down.
FUNCTION void deliver_window(const Problem problem, const Epilogue epilogue, int row, int column, const float* sums);

#define WEIGHT_AT(group, ky, kx, channel, filter) \
  (FIRST_WEIGHT + (group) * GROUP_STEP + (ky) * Y_STEP + (kx) * X_STEP + \
   (channel) * CHANNEL_STEP + (filter) * FILTER_STEP)

FUNCTION Place place_at(bool exists, uint at) {
  const Place place = {exists, at, 0};
  return place;
}

// Of the pixel (y + down, x + across). One part comes from the row and one from K, so half of this leaves the loop.
FUNCTION Place place_in(const Image image, uint sample, uint y, uint x, uint down, uint across, uint channel) {
  const uint corner = ((sample * image.rows + y) * image.columns + x) * image.channels;
  const uint cell = corner + ((down * image.columns + across) * image.channels + channel);
  const bool is_inside = (y + down < (uint)image.rows) & (x + across < (uint)image.columns);
  if (image.pool_rows == 0) return place_at(is_inside, cell);
  const uint window_y = (y + down) / max(1, image.pool_rows), window_x = (x + across) / max(1, image.pool_columns);
  const uint window = (sample * image.stored_rows + window_y) * image.stored_columns + window_x;
  const bool is_stored = (window_y < (uint)image.stored_rows) & (window_x < (uint)image.stored_columns);
  const Place place = {is_inside && is_stored, window * image.channels + channel, (int)cell};
  return place;
}

// A run is 1 number, or 4 that lie side by side at an aligned address and load as one.
FUNCTION void load_run(float* run, int length, GLOBAL const float* values, uint at, bool is_narrow) {
#if LEFT_NARROW || RIGHT_NARROW
  if (is_narrow) {
    GLOBAL const short* from = (GLOBAL const short*)values + at;
    if (length == 4) {
      const float2 pairs = *(GLOBAL const float2*)from;
      run[0] = widened((uint)as_int(pairs.x)), run[1] = as_float(as_int(pairs.x) & UPPER_HALF);
      run[2] = widened((uint)as_int(pairs.y)), run[3] = as_float(as_int(pairs.y) & UPPER_HALF);
    } else {
      run[0] = widened(*from);
    }
    return;
  }
#endif
  if (length == 4) {
    const float4 four = *(GLOBAL const float4*)(values + at);
    run[0] = four.x, run[1] = four.y, run[2] = four.z, run[3] = four.w;
  } else {
    run[0] = values[at];
  }
}

FUNCTION void keep_chosen(float* run, int length, GLOBAL const int* offsets, const Place place) {
  if (length == 4) {
    const int4 four = *(GLOBAL const int4*)(offsets + place.at);
    const int picks[4] = {four.x, four.y, four.z, four.w};
    UNROLLED(i, 4) if (picks[i] != place.cell + i) run[i] = 0.0f;
  } else if (offsets[place.at] != place.cell) {
    run[0] = 0.0f;
  }
}

// Where nothing exists, `run` keeps the zeros that it came with.
FUNCTION void load_left(float* run, const Problem problem, const Place place) {
  if (!place.exists) return;
  load_run(run, LEFT_RUN, problem.left, place.at, LEFT_NARROW);
  if (LEFT_POOLED) keep_chosen(run, LEFT_RUN, problem.left_offsets, place);
}

FUNCTION void load_right(float* run, const Problem problem, const Place place) {
  if (!place.exists) return;
  load_run(run, RIGHT_RUN, problem.right, place.at, RIGHT_NARROW);
  if (RIGHT_POOLED) keep_chosen(run, RIGHT_RUN, problem.right_offsets, place);
}
