// A packed layout of weights or of their gradient: (GROUPS, BLOCKS, OUTER, MIDDLE, INNER, LANES).
//
// One axis of the weights, LENGTH long, is cut into BLOCKS of LANES and padded with zeros. START and the _STEP
// constants say where each packed element lies in the plain weights; a negative step flips an axis.
// All lie before END. With a BUNCH, the cut axis goes on at BUNCH_STEP after so many elements.

#include "vectors.cl"

#define PACKED_VECTORS (GROUPS * BLOCKS * OUTER * MIDDLE * INNER * (LANES / WIDTH))

// A packed vector's lanes are elements `at` and up of the cut axis, in the line that begins at `start`.
typedef struct { int start, at; } Line;

// `block` counts on across the groups.
FUNCTION Line line_at(uint block, int outer, int middle, int inner, int vector) {
  const Line line = {START + (int)(block / BLOCKS) * GROUP_STEP + outer * OUTER_STEP + middle * MIDDLE_STEP +
                         inner * INNER_STEP,
                     (int)(block % BLOCKS) * LANES + vector * WIDTH};
  return line;
}

FUNCTION Line line_of(uint vector) {
  const uint row = vector / (LANES / WIDTH), plane = row / INNER, slab = plane / MIDDLE;
  return line_at(slab / OUTER, slab % OUTER, plane % MIDDLE, row % INNER, vector % (LANES / WIDTH));
}

FUNCTION vec load_line(GLOBAL const float* plain, const Line line) {
  if (line.at >= LENGTH) return 0.0f;
#ifdef BUNCH
#define LANE_START(lane) ((lane) / BUNCH * BUNCH_STEP + (lane) % BUNCH * LANE_STEP)
#else
#define LANE_START(lane) ((lane) * LANE_STEP)
  if (LANE_STEP == 1) return load_row(plain + line.start, line.at, LENGTH);
#endif
  Floats gathered;
  UNROLLED(i, WIDTH) gathered.lane[i] = line.at + i < LENGTH ? plain[line.start + LANE_START(line.at + i)] : 0.0f;
  return gathered.all;
}

// A run is RUN packed rows, RUN_PITCH apart: those along INNER, or with ALONG_TAPS a convolution's taps. It goes by its
// first vector. Its entries count backwards if RUN_STEP is -1, which is their order in the plain weights.
#define RUNS (PACKED_VECTORS / RUN)
#define RUN_STRIDE (RUN_PITCH * (LANES / WIDTH))
FUNCTION int run_of(int number) { return number / RUN_STRIDE * (RUN * RUN_STRIDE) + number % RUN_STRIDE; }
FUNCTION int in_run(int run, int entry) { return run + (RUN_STEP > 0 ? entry : RUN - 1 - entry) * RUN_STRIDE; }

// A stretch is STRETCH entries of a run, from `first` on. Where those lie side by side in the plain weights, as in a
// backward pass or in PyTorch's order, a CPU moves them as a square and transposes it.
#define STRETCHES CEIL_DIV(RUN, STRETCH)
typedef struct { int run, first; } Stretch;

#if IN_SQUARES
#include "cpu/squares.cl"
#define STRETCH WIDTH
FUNCTION void load_stretch(vec* lines, GLOBAL const float* plain, int run, int first) {
  const Line line = line_of(in_run(run, 0));
  const int start = line.start + line.at * LANE_STEP;
  // Whole vectors are the quickest to turn. What they hold past the run is dropped.
  if (line.at + WIDTH <= LENGTH && start + (WIDTH - 1) * LANE_STEP + first + WIDTH <= END) {
    UNROLLED(i, WIDTH) lines[i] = load(plain + start + i * LANE_STEP + first);
  } else {
    vec rows[WIDTH];
    ROLLED(i, WIDTH) rows[i] = line.at + i < LENGTH ? load_row(plain + start + i * LANE_STEP, first, RUN) : (vec)(0.0f);
    UNROLLED(i, WIDTH) lines[i] = rows[i];
  }
  transpose(lines);
}

FUNCTION void store_stretch(GLOBAL float* plain, int run, int first, vec* lines) {
  const Line line = line_of(in_run(run, 0));
  transpose(lines);
  UNROLLED(i, WIDTH)
    if (line.at + i < LENGTH) store_row(plain + line.start + (line.at + i) * LANE_STEP, first, RUN, lines[i]);
}
#else
#define STRETCH 1
FUNCTION void load_stretch(vec* lines, GLOBAL const float* plain, int run, int first) {
  lines[0] = load_line(plain, line_of(in_run(run, first)));
}
#endif

FUNCTION Stretch stretch_of(int number) {
  const int run = number / (RUN_STRIDE * STRETCHES) * RUN_STRIDE + number % RUN_STRIDE;
  const Stretch stretch = {run_of(run), number / RUN_STRIDE % STRETCHES * STRETCH};
  return stretch;
}

FUNCTION void store_line(GLOBAL float* plain, const Line line, vec value) {
  if (line.at >= LENGTH) return;
  if (LANE_STEP == 1) {
    store_row(plain + line.start, line.at, LENGTH, value);
  } else {
    Floats scattered;
    scattered.all = value;
    UNROLLED(i, WIDTH) if (line.at + i < LENGTH) plain[line.start + (line.at + i) * LANE_STEP] = scattered.lane[i];
  }
}
