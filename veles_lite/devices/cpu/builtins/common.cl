// OpenCL's common functions. A scalar argument beside a vector needs no overload of its own, since clang widens it.

#for TYPE in numbers
BUILTIN TYPEn min(TYPEn x, TYPEn y) { return y < x ? y : x; }

#for TYPE in numbers
BUILTIN TYPEn max(TYPEn x, TYPEn y) { return x < y ? y : x; }

#for TYPE in integers
BUILTIN TYPEn clamp(TYPEn x, TYPEn low, TYPEn high) { return min(max(x, low), high); }

#for TYPE in reals
BUILTIN TYPEn clamp(TYPEn x, TYPEn low, TYPEn high) { return fmin(fmax(x, low), high); }

#for TYPE in reals
BUILTIN TYPEn mix(TYPEn x, TYPEn y, TYPEn weight) { return x + (y - x) * weight; }

#for TYPE in reals
BUILTIN TYPEn step(TYPEn edge, TYPEn x) { return x < edge ? (TYPEn)0.0f : 1.0f; }

BUILTIN floatn smoothstep(floatn start, floatn end, floatn x) {
  const floatn t = clamp((x - start) / (end - start), 0.0f, 1.0f);
  return t * t * (3.0f - 2.0f * t);
}

#for TYPE in reals
BUILTIN TYPEn sign(TYPEn x) { return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x == 0.0f ? x : 0.0f; }

BUILTIN floatn degrees(floatn x) { return x * (float)(180 / M_PI); }

BUILTIN floatn radians(floatn x) { return x * (float)(M_PI / 180); }
