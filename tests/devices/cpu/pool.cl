// Kernels for test_pool.py.

KERNEL stir(IN(uint) source, OUT(uint) target) {
  target[GROUP_ID] = 3 * target[GROUP_ID] + source[GROUP_COUNT - 1 - GROUP_ID] + 1;
}

KERNEL meet(volatile GLOBAL int* arrived) {
  atomic_inc(arrived);
  while (*arrived < GROUP_COUNT) {}
}

KERNEL wait_for_python(volatile GLOBAL int* flag) {
  *flag = 1;
  while (*flag == 1) {}
}

// About a tenth of a second.
KERNEL dawdle(OUT(float) sums) {
  ROLLED(i, 50000000) sums[GROUP_ID] = sums[GROUP_ID] * 0.5f + 1.0f;
}

KERNEL quarter(OUT(float) values) { values[GROUP_ID] *= 0.25f; }
