// Copies the next batch out of the data set. A work-group fills one row; rows past the end of the pass get zeros.
//
// `plan` describes the pass: its split (0 train, 1 validation, 2 test), its length, and the shuffle's key and half
// bits, the last being 0 for no shuffle. `positions` holds each row's place in the pass, and moves on by BATCH.
// Inputs have FEATURES values of INPUT_TYPE, to be divided by INPUT_RANGE. Targets are described likewise, and
// have no features when the inputs serve as targets.

#include "training/shuffle.cl"

#define OF_SPLIT(name) (plan[0] == 0 ? train_##name : plan[0] == 1 ? validation_##name : test_##name)
#define COPY_ROW(type, name, length, range)                                                  \
  if (sample < 0) {                                                                          \
    for (int i = LOCAL_ID; i < length; i += GROUP_SIZE) name[row * length + i] = 0;          \
  } else {                                                                                   \
    GLOBAL const type* from = OF_SPLIT(name) + sample * length;                              \
    for (int i = LOCAL_ID; i < length; i += GROUP_SIZE) name[row * length + i] = from[i] / range; \
  }

KERNEL next_batch(IN(int) plan, IN(INPUT_TYPE) train_inputs, IN(INPUT_TYPE) validation_inputs, IN(INPUT_TYPE) test_inputs,
                  IN(TARGET_TYPE) train_targets, IN(TARGET_TYPE) validation_targets, IN(TARGET_TYPE) test_targets,
                  OUT(int) positions, OUT(float) inputs, OUT(BATCH_TARGET_TYPE) targets, OUT(int) indices, OUT(int) live) {
  const int row = GROUP_ID, position = positions[row], count = plan[1];
  const int sample = position >= count ? -1 : plan[3] ? shuffled(position, count, plan[2], plan[3]) : position;
  COPY_ROW(INPUT_TYPE, inputs, FEATURES, INPUT_RANGE)
  COPY_ROW(TARGET_TYPE, targets, TARGET_FEATURES, TARGET_RANGE)
  BARRIER();
  if (LOCAL_ID == 0) {
    positions[row] = position + BATCH;
    indices[row] = sample;
    if (row == 0) live[0] = min(BATCH, count - position), live[1] = plan[0] == 0;
  }
}
