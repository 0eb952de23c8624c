// as_type, which keeps the bits, and convert_type, which keeps the value. Floats are only made by rounding to nearest.

#for TYPE in numbers
#define as_TYPEn(x) __builtin_astype((x), TYPEn)

#for TYPE in numbers
#if N == 1
#define convert_TYPEn(x) ((TYPE)(x))
#else
#define convert_TYPEn(x) __builtin_convertvector((x), TYPEn)
#endif

#for TYPE in float double
#define convert_TYPEn_rte(x) convert_TYPEn(x)

#for TYPE in integers
#for SOURCE in integers
BUILTIN TYPEn convert_TYPEn_sat(SOURCEn x) {
  const SOURCEn low = (SOURCE)((long)LEAST(TYPE) > (long)LEAST(SOURCE) ? LEAST(TYPE) : LEAST(SOURCE));
  const SOURCEn high = (SOURCE)((ulong)GREATEST(TYPE) < (ulong)GREATEST(SOURCE) ? GREATEST(TYPE) : GREATEST(SOURCE));
  return convert_TYPEn(x < low ? low : x > high ? high : x);
}

// The greatest integer may round up as a float, so it is put in after the conversion.
#for TYPE in integers
#for SOURCE in float double
BUILTIN TYPEn convert_TYPEn_sat(SOURCEn x) {
  const SOURCEn low = (SOURCE)LEAST(TYPE), high = (SOURCE)GREATEST(TYPE);
  const TYPEn inside = convert_TYPEn(x < low ? low : x < high ? x : (SOURCEn)0);
  return convert_ITYPEn(x >= high) ? (TYPEn)GREATEST(TYPE) : inside;
}

#for TYPE in float double
BUILTIN TYPEn _veles_rte(TYPEn x) { return __builtin_elementwise_rint(x); }
BUILTIN TYPEn _veles_rtz(TYPEn x) { return x; }
BUILTIN TYPEn _veles_rtp(TYPEn x) { return __builtin_elementwise_ceil(x); }
BUILTIN TYPEn _veles_rtn(TYPEn x) { return __builtin_elementwise_floor(x); }

#for TYPE in integers
#for MODE in rte rtz rtp rtn
BUILTIN TYPEn _veles_MODE(TYPEn x) { return x; }

#for TYPE in integers
#for MODE in rte rtz rtp rtn
#define convert_TYPEn_MODE(x) convert_TYPEn(_veles_MODE(x))
#define convert_TYPEn_sat_MODE(x) convert_TYPEn_sat(_veles_MODE(x))
