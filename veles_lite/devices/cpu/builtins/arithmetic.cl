// Float functions that are an instruction or a few: roots, rounding, signs and exponents.

#for TYPE in reals
#for NAME in sqrt floor ceil trunc rint round
BUILTIN TYPEn NAME(TYPEn x) { return __builtin_elementwise_NAME(x); }

#for TYPE in reals
BUILTIN TYPEn rsqrt(TYPEn x) { return 1.0f / sqrt(x); }

#for TYPE in reals
BUILTIN TYPEn fabs(TYPEn x) { return __builtin_elementwise_abs(x); }

#for TYPE in reals
BUILTIN TYPEn copysign(TYPEn x, TYPEn y) { return __builtin_elementwise_copysign(x, y); }

#for TYPE in reals
BUILTIN TYPEn fma(TYPEn x, TYPEn y, TYPEn z) { return __builtin_elementwise_fma(x, y, z); }

#for TYPE in reals
BUILTIN TYPEn mad(TYPEn x, TYPEn y, TYPEn z) { return x * y + z; }

// A NaN loses to a number.
#for TYPE in reals
#for NAME in min max
BUILTIN TYPEn fNAME(TYPEn x, TYPEn y) { return __builtin_elementwise_NAMEnum(x, y); }

#for TYPE in reals
BUILTIN TYPEn maxmag(TYPEn x, TYPEn y) { return fabs(x) > fabs(y) ? x : fabs(y) > fabs(x) ? y : fmax(x, y); }

#for TYPE in reals
BUILTIN TYPEn minmag(TYPEn x, TYPEn y) { return fabs(x) < fabs(y) ? x : fabs(y) < fabs(x) ? y : fmin(x, y); }

#for TYPE in reals
BUILTIN TYPEn fdim(TYPEn x, TYPEn y) { return x <= y ? 0.0f : x - y; }

BUILTIN floatn nan(uintn code) { return as_floatn(code | 0x7fc00000u); }

// Squares of floats can't overflow or underflow as doubles.
BUILTIN floatn hypot(floatn x, floatn y) {
  const doublen a = convert_doublen(x), b = convert_doublen(y);
  return isinf(x) || isinf(y) ? INFINITY : convert_floatn(__builtin_elementwise_sqrt(a * a + b * b));
}

BUILTIN floatn ldexp(floatn x, intn k) {
  const longn exponent = convert_longn(k < -300 ? -300 : k > 300 ? 300 : k);
  return convert_floatn(convert_doublen(x) * as_doublen((exponent + 1023) << 52));
}

// As a double, no float is denormal.
BUILTIN intn ilogb(floatn x) {
  const intn exponent = convert_intn(as_longn(convert_doublen(fabs(x))) >> 52) - 1023;
  return x == 0.0f ? FP_ILOGB0 : isfinite(x) ? exponent : INT_MAX;
}

BUILTIN floatn logb(floatn x) { return x == 0.0f ? -INFINITY : isfinite(x) ? convert_floatn(ilogb(x)) : fabs(x); }

#for SPACE in __private __global __local
BUILTIN floatn frexp(floatn x, SPACE intn* exponent) {
  *exponent = x != 0.0f && isfinite(x) ? ilogb(x) + 1 : 0;
  return ldexp(x, -*exponent);
}

#for SPACE in __private __global __local
BUILTIN floatn modf(floatn x, SPACE floatn* whole) {
  *whole = trunc(x);
  return copysign(isinf(x) ? 0.0f : x - trunc(x), x);
}

// The fraction of a tiny negative number would round to 1.
#for SPACE in __private __global __local
BUILTIN floatn fract(floatn x, SPACE floatn* whole) {
  *whole = floor(x);
  const floatn part = x - floor(x);
  return x == 0.0f || isinf(x) ? copysign((floatn)0.0f, x) : part == 1.0f ? 0x1.fffffep-1f : part;
}

#for PREFIX in native half
BUILTIN floatn PREFIX_recip(floatn x) { return 1.0f / x; }
BUILTIN floatn PREFIX_divide(floatn x, floatn y) { return x / y; }
