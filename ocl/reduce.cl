// Sums and maxima over a work-group, in a fixed tree. Every work-item must call them, and each gets the result.
// GROUP_SIZE is a power of two, and `shared` has room for GROUP_SIZE floats.

// Each `team` of neighbouring work-items, a power of two, has a result of its own.
FUNCTION float group_reduce(float value, LOCAL float* shared, int team, bool maximum) {
  if (team == 1) return value;
  const int member = LOCAL_ID % team;
  BARRIER();  // the last call's result may still be being read
  shared[LOCAL_ID] = value;
  for (int distance = team / 2; distance > 0; distance /= 2) {
    BARRIER();
    if (member < distance) {
      const float other = shared[LOCAL_ID + distance];
      shared[LOCAL_ID] = value = maximum ? fmax(value, other) : value + other;
    }
  }
  BARRIER();
  return shared[LOCAL_ID - member];
}

#define group_sum(value, shared) group_reduce(value, shared, GROUP_SIZE, false)
#define group_max(value, shared) group_reduce(value, shared, GROUP_SIZE, true)
