// OpenCL's common functions. A scalar argument beside a vector needs no overload of its own, since clang widens it.

#for TYPE in numbers
BUILTIN TYPEn min(TYPEn x, TYPEn y) { return y < x ? y : x; }

#for TYPE in numbers
BUILTIN TYPEn max(TYPEn x, TYPEn y) { return x < y ? y : x; }

#for TYPE in integers
BUILTIN TYPEn clamp(TYPEn x, TYPEn low, TYPEn high) { return min(max(x, low), high); }

BUILTIN floatn clamp(floatn x, floatn low, floatn high) { return fmin(fmax(x, low), high); }

BUILTIN floatn mix(floatn x, floatn y, floatn weight) { return x + (y - x) * weight; }

BUILTIN floatn step(floatn edge, floatn x) { return x < edge ? (floatn)0.0f : 1.0f; }

BUILTIN floatn smoothstep(floatn start, floatn end, floatn x) {
  const floatn t = clamp((x - start) / (end - start), 0.0f, 1.0f);
  return t * t * (3.0f - 2.0f * t);
}

BUILTIN floatn sign(floatn x) { return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x == 0.0f ? x : 0.0f; }

BUILTIN floatn degrees(floatn x) { return x * (float)(180 / M_PI); }

BUILTIN floatn radians(floatn x) { return x * (float)(M_PI / 180); }
