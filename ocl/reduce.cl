// Sums and maxima over a work-group, in a fixed tree. Every work-item must call them, and each gets the result.
// GROUP_SIZE is a power of two, and `shared` has room for GROUP_SIZE floats.

FUNCTION float group_reduce(float value, LOCAL float* shared, bool maximum) {
#if GROUP_SIZE > 1
  BARRIER();  // the last call's result may still be being read
  shared[LOCAL_ID] = value;
  for (int distance = GROUP_SIZE / 2; distance > 0; distance /= 2) {
    BARRIER();
    if (LOCAL_ID < distance) {
      const float other = shared[LOCAL_ID + distance];
      shared[LOCAL_ID] = value = maximum ? fmax(value, other) : value + other;
    }
  }
  BARRIER();
  value = shared[0];
#endif
  return value;
}

#define group_sum(value, shared) group_reduce(value, shared, false)
#define group_max(value, shared) group_reduce(value, shared, true)
