// For each of COUNT values, how many of a sorted table's LENGTH entries are less, or with RIGHT, not larger.
//
// A work-item bisects for TOGETHER values at once, so that their loads overlap and their comparisons fill vectors.
// NaN is the largest value.

#define IS_LESS(a, b) (!((a) >= (b)) & ((a) == (a)))
#define IS_PASSED(entry, value) (RIGHT ? !IS_LESS(value, entry) : IS_LESS(entry, value))

KERNEL search(IN(float) table, IN(float) values, OUT(int) counts) {
  FOR_EACH(job, CEIL_DIV(COUNT, TOGETHER)) {
    const int first = job * TOGETHER, count = min(TOGETHER, COUNT - first);
    float entries[TOGETHER];
    int passed[TOGETHER];
    for (int i = 0; i < count; i++) passed[i] = 0;
    for (int left = LENGTH; left > 0; left /= 2) {
      const int step = left - left / 2;
      for (int i = 0; i < count; i++) entries[i] = table[passed[i] + step - 1];
      for (int i = 0; i < count; i++) passed[i] += IS_PASSED(entries[i], values[first + i]) ? step : 0;
    }
    for (int i = 0; i < count; i++) counts[first + i] = passed[i];
  }
}
