// output = FACTOR * input, for COUNT values.

KERNEL scale(IN(float) input, OUT(float) output) {
  FOR_EACH(i, COUNT) output[i] = FACTOR * input[i];
}
