// load_row for data that isn't float: load_as_floats(type, row, at, length), with type float, double, int or uchar.

#include "vectors.cl"

#define load_as_floats(type, row, at, length) OF_WIDTH(floats_from_, type)(row, at, length)
#define floats_from_float load_row
#define floats_from_double(row, at, length) converted(vec, load_row_float64(row, at, length))

#if WIDTH == 1
#define floats_from_int(row, at, length) ((float)(row)[at])
#define floats_from_uchar floats_from_int
#else
#define convert_vec OF_WIDTH(convert_float, WIDTH)
#define floats_from_int(row, at, length) convert_vec(load_row_ints(row, at, length))

FUNCTION vec floats_from_uchar(GLOBAL const uchar* row, int at, int length) {
  if (at + WIDTH <= length) return convert_vec(OF_WIDTH(vload, WIDTH)(0, row + at));
  Floats end;
  UNROLLED(i, WIDTH) end.lane[i] = i < length % WIDTH ? row[at + i] : 0.0f;
  return end.all;
}
#endif
