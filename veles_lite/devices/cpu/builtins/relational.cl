// Tests, selections and shuffles. As with the operators, truth is 1 in a scalar and -1 in a vector's lane.

BUILTIN intn isequal(floatn x, floatn y) { return x == y; }

BUILTIN intn isnotequal(floatn x, floatn y) { return x != y; }

BUILTIN intn isgreater(floatn x, floatn y) { return x > y; }

BUILTIN intn isgreaterequal(floatn x, floatn y) { return x >= y; }

BUILTIN intn isless(floatn x, floatn y) { return x < y; }

BUILTIN intn islessequal(floatn x, floatn y) { return x <= y; }

BUILTIN intn islessgreater(floatn x, floatn y) { return x < y || x > y; }

BUILTIN intn isordered(floatn x, floatn y) { return x == x && y == y; }

BUILTIN intn isunordered(floatn x, floatn y) { return x != x || y != y; }

#for TYPE in reals
BUILTIN ITYPEn isnan(TYPEn x) { return x != x; }

#for TYPE in reals
BUILTIN ITYPEn isinf(TYPEn x) { return __builtin_elementwise_abs(x) == INFINITY; }

#for TYPE in reals
BUILTIN ITYPEn isfinite(TYPEn x) { return __builtin_elementwise_abs(x) < INFINITY; }

BUILTIN intn isnormal(floatn x) { return isfinite(x) && __builtin_elementwise_abs(x) >= FLT_MIN; }

#for TYPE in reals
BUILTIN ITYPEn signbit(TYPEn x) { return as_ITYPEn(x) < 0; }

#for TYPE in char short int long
#if N == 1
BUILTIN int any(TYPEn x) { return x < 0; }
#else
BUILTIN int any(TYPEn x) { return __builtin_reduce_or(x) < 0; }
#endif

#for TYPE in char short int long
#if N == 1
BUILTIN int all(TYPEn x) { return x < 0; }
#else
BUILTIN int all(TYPEn x) { return __builtin_reduce_and(x) < 0; }
#endif

#for TYPE in numbers
BUILTIN TYPEn select(TYPEn a, TYPEn b, ITYPEn mask) { return mask ? b : a; }
BUILTIN TYPEn select(TYPEn a, TYPEn b, UTYPEn mask) { return as_ITYPEn(mask) ? b : a; }

#for TYPE in numbers
BUILTIN TYPEn bitselect(TYPEn a, TYPEn b, TYPEn mask) {
  const UTYPEn bits = (as_UTYPEn(a) & ~as_UTYPEn(mask)) | (as_UTYPEn(b) & as_UTYPEn(mask));
  return as_TYPEn(bits);
}

#for TYPE in numbers
#for COUNT in 2 4 8 16
#if N > 1 && N != 3
BUILTIN TYPEn shuffle(TYPECOUNT x, UTYPEn mask) {
  TYPEn result;
  for (int i = 0; i < N; i++) result[i] = x[mask[i] % COUNT];
  return result;
}
#endif

#for TYPE in numbers
#for COUNT in 2 4 8 16
#if N > 1 && N != 3
BUILTIN TYPEn shuffle2(TYPECOUNT x, TYPECOUNT y, UTYPEn mask) {
  return (mask & (UTYPE)COUNT) != (UTYPE)0 ? shuffle(y, mask) : shuffle(x, mask);
}
#endif
