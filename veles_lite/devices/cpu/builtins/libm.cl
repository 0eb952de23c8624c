// Rare functions, which go through the C library lane by lane. Its double versions are accurate on every system.

#for TYPE in reals
#for NAME in acos acosh asin asinh atan atanh cbrt lgamma tgamma
BUILTIN TYPEn NAME(TYPEn x) {
  for (int i = 0; i < N; i++) LANES(TYPE, x)[i] = __builtin_NAME(LANES(TYPE, x)[i]);
  return x;
}

#for TYPE in reals
#for NAME in atan2 remainder
BUILTIN TYPEn NAME(TYPEn x, TYPEn y) {
  for (int i = 0; i < N; i++) LANES(TYPE, x)[i] = __builtin_NAME(LANES(TYPE, x)[i], LANES(TYPE, y)[i]);
  return x;
}

BUILTIN floatn fmod(floatn x, floatn y) {
  for (int i = 0; i < N; i++) LANES(float, x)[i] = __builtin_fmod(LANES(float, x)[i], LANES(float, y)[i]);
  return x;
}

BUILTIN floatn nextafter(floatn x, floatn y) {
  for (int i = 0; i < N; i++) LANES(float, x)[i] = __builtin_nextafterf(LANES(float, x)[i], LANES(float, y)[i]);
  return x;
}

#for NAME in acos asin atan
BUILTIN floatn NAMEpi(floatn x) { return NAME(x) / M_PI_F; }

BUILTIN floatn atan2pi(floatn y, floatn x) { return atan2(y, x) / M_PI_F; }
