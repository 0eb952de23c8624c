// A product's epilogue: generated STATEMENTS on each `sum`, and then perhaps one choice in each window.
//
// TARGET is the Image of the sums. If it is plain, the statements store their own results. If it is pooled, each window
// keeps one VALUE: its best (RANK is defined), or the one that `picks` names.
// A product calls open_window, then consider for each sum of the window, then close_window. In a plain target, any
// sums of the same filters may share a window.
// The statements may add to TOTALS, each (parts, all filters). A CPU's task takes its own stretch of those with
// open_part, and a window keeps its terms in registers until it closes.

#include "generated/lanes.cl"
#include "pooling/selection.cl"
#include "products/image.cl"

#define EPILOGUE_READS READS(READ_PARAMETER) IN(int) picks, IN(int) live
#define EPILOGUE_WRITES WRITES(WRITE_PARAMETER) OUT(float) output, OUT(float) chosen_sums, OUT(int) offsets
#define LISTED(type, name) name,
#define EPILOGUE_ARGUMENTS {READS(LISTED) WRITES(LISTED) picks, output, chosen_sums, offsets}

#define READ_FIELD(type, name) GLOBAL const type* name;
#define WRITE_FIELD(type, name) GLOBAL type* name;
#define TOTAL_FIELD(type, name) vec name;
#define UNPACK_READ(type, name) GLOBAL const type* name = epilogue.name;
#define UNPACK_WRITE(type, name) GLOBAL type* name = epilogue.name;

typedef struct {
  READS(READ_FIELD)
  WRITES(WRITE_FIELD)
  GLOBAL const int* picks;
  GLOBAL float* output;
  GLOBAL float* chosen_sums;
  GLOBAL int* offsets;
} Epilogue;

// `first` is the group's first channel, and `at` the vector's place among the group's FILTERS.
typedef struct {
  int stored, first, at;
  vec value, sum;
  ivec offset;
  TOTALS(TOTAL_FIELD)
#ifdef CENTRES
  bool has_centre;
  vec centre;
#endif
} Window;

// It zeroes `vectors` of the group's FILTERS, from `from` on.
FUNCTION Epilogue open_part(Epilogue epilogue, int part, int first, int from, int vectors) {
  const Image image = TARGET;
#define OPEN_TOTAL(type, name)                                                   \
  epilogue.name += part * image.channels;                                        \
  for (int at = from; at < min(FILTERS, from + vectors * WIDTH); at += WIDTH) \
    store_row(epilogue.name + first, at, FILTERS, 0.0f);
  TOTALS(OPEN_TOTAL)
  return epilogue;
}

// A CPU can't foresee the scattered lines of a tile, and would wait for each. So a product names an entry of its target
// ahead of time, for the STREAMS: the arrays that the statements read or write at their own index.
FUNCTION void expect(const Epilogue epilogue, int entry) {
#if CPU_SHAPES
// OpenCL has no prefetch of a signed char.
#define EXPECT(type, name) prefetch((GLOBAL const uchar*)(epilogue.name + entry), 1);
  STREAMS(EXPECT)
#endif
}

FUNCTION Window open_window(const Epilogue epilogue, int stored_pixel, int first, int at) {
  Window window;
  window.stored = stored_pixel + first;
  window.first = first;
  window.at = at;
  window.value = window.sum = 0.0f;
  window.offset = PICKING ? load_row_ints(epilogue.picks + window.stored, at, FILTERS) : (ivec)(0);
#define BEGIN_TOTAL(type, name) window.name = 0.0f;
  TOTALS(BEGIN_TOTAL)
#ifdef CENTRES
  window.has_centre = epilogue.COUNTS[first + at] != 0.0f;
  window.centre = load_row(epilogue.CENTRES + first, at, FILTERS);
#endif
  return window;
}

#ifdef CENTRES
// A part's first value is its centre, and the only term of that total.
FUNCTION vec from_the_centre(Window* window, vec value) {
  if (!window->has_centre) window->CENTRES = window->centre = value;
  window->has_centre = true;
  return value - window->centre;
}
#endif

// The window is changed in place, since Mesa drops the stores to a struct that is assigned whole in an unrolled loop.
FUNCTION void consider(const Epilogue epilogue, Window* window, bool is_first, vec sum, int pixel) {
  const uint start = pixel + window->first;
  const int at = window->at;
  READS(UNPACK_READ)
  WRITES(UNPACK_WRITE)
  PROLOGUE
  STATEMENTS
#ifdef VALUE
  const ivec offset = pixel + window->first + at + LANE_NUMBERS;
#if PICKING
  window->value = offset == window->offset ? VALUE : window->value;
#else
  const ivec wins = is_first ? (ivec)(-1) : (ivec)(BEATS(VALUE, window->value));
  window->value = wins ? VALUE : window->value;
  window->sum = wins ? sum : window->sum;
  window->offset = wins ? offset : window->offset;
#endif
#endif
}

FUNCTION void close_window(const Epilogue epilogue, const Window window) {
#define END_TOTAL(type, name)                                  \
  store_row(epilogue.name + window.first, window.at, FILTERS, \
            load_row(epilogue.name + window.first, window.at, FILTERS) + window.name);
  TOTALS(END_TOTAL)
#ifdef VALUE
  store_row(epilogue.output + window.stored, window.at, FILTERS, window.value);
  if (STORE_SUMS) store_row(epilogue.chosen_sums + window.stored, window.at, FILTERS, window.sum);
  if (STORE_OFFSETS) store_row_ints(epilogue.offsets + window.stored, window.at, FILTERS, window.offset);
#endif
}

// For a plain target of one group, such as a matrix with FILTERS columns.
FUNCTION void deliver(const Epilogue epilogue, int row, int at, vec sum) {
  Window window = open_window(epilogue, row * FILTERS, 0, at);
  consider(epilogue, &window, true, sum, row * FILTERS);
  close_window(epilogue, window);
}
