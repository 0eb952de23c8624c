// The schedule for large layers on GPUs: a launch for each step, with a tiled product for the whole batch between
// them. `given` holds the step. The forward pass begins with a launch at -1, for the first product's sake. See
// layout.cl.

#include "recurrent/layout.cl"

#define FIRST_PARAMETERS IN(int) given, IN(float) sums
#define LAST_PARAMETERS , OUT(float) memories, OUT(float) step_deltas
#define BAND BATCH
#define MEMORY_PITCH OUTPUTS
#define DELTAS_PITCH GATE_COLUMNS

#define OPEN const int first = 0;
#define FOR_BANDS
#define STARTS (given[0] == FIRST_STEP)
#define ENDS (given[0] == STEPS - 1)
#define FOR_STEPS(step) for (int step = given[0]; step >= 0; step = -1)
#define FOR_BAND(row, at) FOR_EACH(index, BATCH * OUTPUTS) AS_VECTOR(index, row, at)
#define MULTIPLY(left, pitch)
#define EXPECT(address)
#define END_STEP
#define SUM_AT(row, start, at) sums[(row) * COLUMNS + (start) + (at)]
#define take load
#define put store
#define put_row store_row
