// Zeroes COUNT values.

KERNEL clear(OUT(float) values) {
  FOR_EACH(i, COUNT) values[i] = 0.0f;
}
