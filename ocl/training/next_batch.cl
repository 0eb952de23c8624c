// Copies the next batch out of the data set. A work-group takes ROWS short rows, or one of the PIECES of a long one.
// Rows past the pass's end get zeros.
//
// `plan` describes the pass: its split (0 train, 1 validation, 2 test), its length, and the shuffle's key and half
// bits, the last being 0 for no shuffle. `positions` holds the place in the pass of each group's first row, and moves
// on by WHOLE_BATCH, of which these BATCH rows are the slice from FIRST_ROW on.
//
// COLUMNS(X) lists the arrays of a sample as X(number, stored type, batch's type, values, range, scaled). Floats are
// divided by their range. If scaled, `scales` is (2, values): what to subtract then, and what to divide by.
//
// With a WINDOW, the splits' arrays hold only this slice's samples among so many, in the order of the pass.

#include "training/convert.cl"
#include "training/shuffle.cl"

#define SOURCES(n, stored, type, count, range, scaled) \
  IN(type) scales##n, IN(stored) train##n, IN(stored) validation##n, IN(stored) test##n,
#define RESULTS(n, stored, type, count, range, scaled) OUT(type) batch##n,
#define SAMPLE(n, count) ((plan[0] == 0 ? train##n : plan[0] == 1 ? validation##n : test##n) + place * count)

#define PIECE(count) (CEIL_DIV(VECTORS(count), PIECES * GROUP_SIZE) * GROUP_SIZE * WIDTH)
#define COPY(n, stored, type, count, range, scaled)                                                     \
  for (int at = piece * PIECE(count) + LOCAL_ID * WIDTH; at < min(count, (piece + 1) * PIECE(count)); \
       at += GROUP_SIZE * WIDTH) { COPY_##type(n, stored, count, range, scaled) }
#define COPY_int(n, stored, count, range, scaled) \
  store_row_ints(batch##n + row * count, at, count, \
      sample < 0 ? (ivec)(0) : load_row_ints(SAMPLE(n, count), at, count));
#define COPY_float(n, stored, count, range, scaled)                                                        \
  vec value = 0.0f;                                                                                        \
  if (sample >= 0) {                                                                                       \
    value = load_as_floats(stored, SAMPLE(n, count), at, count) / range;                                   \
    if (scaled) value = (value - load_row(scales##n, at, count)) / load_row(scales##n + count, at, count); \
  }                                                                                                        \
  store_row(batch##n + row * count, at, count, value);
#define COPY_double(n, stored, count, range, scaled)                                    \
  for (int i = at; i < min(count, at + WIDTH); i++) {                                   \
    double value = sample < 0 ? 0.0 : (double)SAMPLE(n, count)[i] / range;              \
    if (scaled && sample >= 0) value = (value - scales##n[i]) / scales##n[count + i];   \
    batch##n[row * count + i] = value;                                                  \
  }

KERNEL next_batch(IN(int) plan, COLUMNS(SOURCES) GLOBAL int* positions, COLUMNS(RESULTS) OUT(int) indices,
                  OUT(int) live) {
  const int first_row = GROUP_ID / PIECES * ROWS, piece = GROUP_ID % PIECES;
  const int first_position = positions[GROUP_ID], samples = plan[1];
  Indices chosen;
  UNROLLED(v, VECTORS(ROWS)) {
    const ivec offsets = min(v * WIDTH + LANE_NUMBERS, (ivec)(ROWS - 1));
    chosen.all[v] = min(as_unsigned(offsets) + (uint)first_position, (uvec)((uint)samples - 1u));
  }
  if (plan[3]) shuffle_indices(&chosen, samples, plan[2], plan[3]);
  ROLLED(offset, min(ROWS, BATCH - first_row)) {
    const int row = first_row + offset, position = first_position + offset;
    const int sample = position >= samples ? -1 : chosen.of[offset];
    const int place = WINDOW ? position % max(1, WINDOW) / WHOLE_BATCH * BATCH + row : sample;
    COLUMNS(COPY)
    if (LOCAL_ID == 0 && piece == 0) indices[row] = sample;
  }
  BARRIER();
  if (LOCAL_ID == 0) positions[GROUP_ID] = first_position + WHOLE_BATCH;
  if (GLOBAL_ID == 0)
    live[0] = max(0, min(BATCH, samples - first_position)), live[1] = plan[0] == 0, live[2] = FIRST_ROW;
}
