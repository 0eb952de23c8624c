// Gathers several arrays into a `bucket` of SIZE floats, each times a weight, and puts that weight last. After the
// ranks have summed their buckets, UNPACKING divides by the summed weight, unless it is SUMMED alone, and scatters
// them.
//
// ARRAYS(X) lists them as X(number, size, first work-group, place in the bucket). A work-group moves CHUNK values.

#include "reduce.cl"
#include "vectors.cl"

#ifdef ARRAYS
#if UNPACKING
#define MOVED GLOBAL float*
#define PARAMETER(n, size, first_group, own_place) , OUT(float) array_##n
#else
#define MOVED GLOBAL const float*
#define PARAMETER(n, size, first_group, own_place) IN(float) array_##n,
#endif
#define CHOOSE(n, size, first_group, own_place) \
  if (GROUP_ID >= first_group) \
    array = array_##n, length = size, start = (GROUP_ID - first_group) * CHUNK, place = own_place;
#define FOR_CHUNK(at)                      \
  MOVED array = array_0;                   \
  int length = 0, start = 0, place = 0;    \
  ARRAYS(CHOOSE)                           \
  const float weight = bucket[SIZE];       \
  for (int at = start + LOCAL_ID * WIDTH; at - start < min(CHUNK, length - start); at += GROUP_SIZE * WIDTH)

#if UNPACKING
KERNEL move(IN(float) bucket ARRAYS(PARAMETER)) {
  FOR_CHUNK(at)
    store_row(array, at, length, load_row(bucket + place, at, length) / (SUMMED || weight == 0.0f ? 1.0f : weight));
}
#else
// What has no weight may be NaN.
KERNEL move(ARRAYS(PARAMETER) OUT(float) bucket) {
  FOR_CHUNK(at)
    store_row(bucket + place, at, length, weight == 0.0f ? (vec)(0.0f) : load_row(array, at, length) * weight);
}
#endif

#else
// The weight is the number of live samples, at most MOST_SAMPLES, or else the sum of a COLUMN of the loss's tallies.
KERNEL weigh(IN(TALLY) tallies, IN(int) live, OUT(float) bucket) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  float sum = 0.0f;
  for (int row = LOCAL_ID; row < ROWS; row += GROUP_SIZE) sum += tallies[row * COLUMNS + COLUMN];
  sum = group_sum(sum, shared);
  if (LOCAL_ID == 0) bucket[SIZE] = MOST_SAMPLES ? min(live[0], MOST_SAMPLES) : sum;
}
#endif
