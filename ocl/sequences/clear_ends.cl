// Zeroes (batch, STEPS, FEATURES) past the end of each sequence. A work-group handles one sequence.

KERNEL clear_ends(IN(int) lengths, OUT(float) values) {
  for (int i = lengths[GROUP_ID] * FEATURES + LOCAL_ID; i < STEPS * FEATURES; i += GROUP_SIZE)
    values[GROUP_ID * STEPS * FEATURES + i] = 0.0f;
}
