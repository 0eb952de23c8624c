// Copies the next batch out of the data set. A work-group fills one row; rows past the end of the pass get zeros.
//
// `plan` describes the pass: its split (0 train, 1 validation, 2 test), its length, and the shuffle's key and half
// bits, the last being 0 for no shuffle. `positions` holds each row's place in the pass, and moves on by
// WHOLE_BATCH, of which these BATCH rows are the slice from FIRST_ROW on.
// Inputs have FEATURES values of INPUT_TYPE, to be divided by INPUT_RANGE. Targets are described likewise, and
// have no features when the inputs serve as targets. With RAGGED, the inputs are sequences with `lengths`.
// With SCALED, `scales` is (2, FEATURES): what to subtract from the inputs, and what to divide them by.
//
// With a WINDOW, the splits' arrays hold only this slice's samples among so many, in the order of the pass.

#include "rows.cl"
#include "training/convert.cl"
#include "training/shuffle.cl"

#if WHOLE_TARGETS
#define BATCH_TARGET int
#else
#define BATCH_TARGET float
#endif

#define OF_SPLIT(name) (plan[0] == 0 ? train_##name : plan[0] == 1 ? validation_##name : test_##name)
#define SAMPLE(name, length) (OF_SPLIT(name) + stored * length)
#define SPLITS(type, name) IN(type) train_##name, IN(type) validation_##name, IN(type) test_##name

KERNEL next_batch(IN(int) plan, IN(float) scales, SPLITS(INPUT_TYPE, inputs), SPLITS(TARGET_TYPE, targets),
                  SPLITS(int, lengths), GLOBAL int* positions, OUT(float) inputs, OUT(BATCH_TARGET) targets,
                  OUT(int) lengths, OUT(int) indices, OUT(int) live) {
  const int row = GROUP_ID, position = positions[row], count = plan[1];
  const int sample = position >= count ? -1 : plan[3] ? shuffled(position, count, plan[2], plan[3]) : position;
  const int stored = WINDOW ? position % max(1, WINDOW) / WHOLE_BATCH * BATCH + row : sample;
  FOR_VECTORS(at, FEATURES) {
    vec value = 0.0f;
    if (sample >= 0) {
      value = load_as_floats(INPUT_TYPE, SAMPLE(inputs, FEATURES), at, FEATURES) / INPUT_RANGE;
      if (SCALED) value = (value - load_row(scales, at, FEATURES)) / load_row(scales + FEATURES, at, FEATURES);
    }
    store_row(inputs + row * FEATURES, at, FEATURES, value);
  }
#if WHOLE_TARGETS
  FOR_VECTORS(at, TARGET_FEATURES)
    store_row_ints(targets + row * TARGET_FEATURES, at, TARGET_FEATURES,
                   sample < 0 ? (ivec)(0) : load_row_ints(SAMPLE(targets, TARGET_FEATURES), at, TARGET_FEATURES));
#else
  FOR_VECTORS(at, TARGET_FEATURES) {
    vec value = 0.0f;
    if (sample >= 0) value = load_as_floats(TARGET_TYPE, SAMPLE(targets, TARGET_FEATURES), at, TARGET_FEATURES);
    store_row(targets + row * TARGET_FEATURES, at, TARGET_FEATURES, value / TARGET_RANGE);
  }
#endif
  BARRIER();
  if (LOCAL_ID == 0) {
    positions[row] = position + WHOLE_BATCH;
    indices[row] = sample;
    if (RAGGED) lengths[row] = sample < 0 ? 0 : OF_SPLIT(lengths)[stored];
    if (row == 0) live[0] = max(0, min(BATCH, count - position)), live[1] = plan[0] == 0, live[2] = FIRST_ROW;
  }
}
