// total += input, for COUNT values.

KERNEL add(IN(float) input, GLOBAL float* total) {
  FOR_EACH(i, COUNT) total[i] += input[i];
}
