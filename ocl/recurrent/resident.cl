// The schedule for small layers on GPUs: a work-group takes one sample through all STEPS, with the weights in its
// registers and all else in local memory. A work-item has SPAN weights of one column, in one of SPLITS. See layout.cl.

#include "recurrent/layout.cl"

#define FIRST_PARAMETERS IN(float) weights
#define LAST_PARAMETERS
#define BAND 1
// Zeros follow the product's left side, up to its last span's end.
#define MEMORY_PITCH (SPLITS * SPAN)
#define DELTAS_PITCH (SPLITS * SPAN)
#define IN_GROUP(i, count) for (int i = LOCAL_ID; i < (count); i += GROUP_SIZE)

#define OPEN                                                                                      \
  LOCAL_ARRAY float memories[MEMORIES * MEMORY_PITCH];                                            \
  LOCAL_ARRAY float step_deltas[DELTAS_PITCH];                                                    \
  LOCAL_ARRAY float sums[GROUP_SIZE];                                                             \
  const int first = GROUP_ID, first_k = min(LOCAL_ID / COLUMNS, SPLITS - 1) * SPAN;               \
  float own[SPAN];                                                                                \
  UNROLLED(k, SPAN)                                                                               \
    own[k] = first_k + k < K_SIZE ? weights[(first_k + k) * K_STEP + LOCAL_ID % COLUMNS * COLUMN_STEP] : 0.0f; \
  IN_GROUP(k, SPLITS * SPAN) if (k >= K_SIZE) memories[k] = step_deltas[k] = 0.0f;
#define FOR_BANDS
#define STARTS true
#define ENDS true
#define FOR_STEPS(step) ROLLED(step, STEPS)
#define FOR_BAND(row, at) IN_GROUP(index, OUTPUTS) AS_VECTOR(index, row, at)
#define MULTIPLY(left, pitch)                   \
  BARRIER();                                    \
  sums[LOCAL_ID] = span_sum(own, left + first_k); \
  BARRIER()
// PoCL can't compile a loop of barriers that some work-items leave sooner.
#define EXPECT(address)
#define END_STEP BARRIER()
#define SUM_AT(row, start, at) column_sum(sums + (start) + (at))
#define take(from) (*(from))
#define put(to, value) (*(to) = (value))
#define put_row(row, at, length, value) ((row)[at] = (value))

// Two sums, so that each multiply needn't wait for the one before.
FUNCTION float span_sum(const float* own, LOCAL const float* left) {
  float even = 0.0f, odd = 0.0f;
  UNROLLED(i, SPAN / 4) {
    const float4 four = ((LOCAL const float4*)left)[i];
    even += own[4 * i] * four.x, odd += own[4 * i + 1] * four.y;
    even += own[4 * i + 2] * four.z, odd += own[4 * i + 3] * four.w;
  }
  return even + odd;
}

FUNCTION float column_sum(LOCAL const float* sums) {
  float sum = 0.0f;
  UNROLLED(split, SPLITS) sum += sums[split * COLUMNS];
  return sum;
}
