// `dvec` holds WIDTH doubles. Only a kernel that needs them includes this, since some GPUs have none.

#include "numbers/longs.cl"

DEFINE_VECTOR(_float64, double, dvec)

FUNCTION double sum_of_lanes_float64(dvec value) {
  union { dvec all; double lane[WIDTH]; } sums;
  sums.all = value;
  UNROLLED(pass, 4) UNROLLED(i, WIDTH / 2)
    if (i < WIDTH / 2 >> pass) sums.lane[i] += sums.lane[i + (WIDTH / 2 >> pass)];
  return sums.lane[0];
}

// Where exp overflows, the quotient is the right limit.
#define logistic_float64(x) (1.0 / (1.0 + exp(-(x))))

#define load_row_bfloat16_float64(row, at, length) converted(dvec, load_row_bfloat16(row, at, length))
