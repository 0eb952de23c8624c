// Sines, cosines and tangents. They work in doubles, where taking away multiples of π is accurate without FMA.

// sin(r + kπ) for |r| <= π/2, where `rounded` is k + WIDE_ROUNDER. The polynomial is a minimax fit.
BUILTIN doublen _veles_sine(doublen r, doublen rounded) {
  const doublen u = r * r, p = -1.98408679067e-4 + u * (2.75253683214e-6 + u * -2.388861715584e-8);
  const doublen sine = r * (1.0 + u * (-0.166666666261 + u * (0.008333331106381 + u * p)));
  return as_doublen(as_ulongn(sine) ^ as_ulongn(rounded) << 63);
}

// sin(x + phase × π) for |x| <= 2^24. The head of π has 28 bits, so its product is exact.
BUILTIN doublen _veles_wave(floatn x, double phase) {
  const doublen wide = convert_doublen(x), rounded = wide * M_1_PI + phase + WIDE_ROUNDER;
  const doublen k = rounded - WIDE_ROUNDER - phase;
  return _veles_sine(wide - k * 0x1.921fb54p1 - k * 1.984187159361081e-9, rounded);
}

BUILTIN floatn _veles_near_sin(floatn x) { return convert_floatn(_veles_wave(x, 0.0)); }

BUILTIN floatn _veles_near_cos(floatn x) { return convert_floatn(_veles_wave(x, 0.5)); }

BUILTIN floatn _veles_near_tan(floatn x) { return convert_floatn(_veles_wave(x, 0.0) / _veles_wave(x, 0.5)); }

// Lanes beyond 2^24 go to the C library.
#for NAME in sin cos tan
OUTLINED floatn _veles_far_NAME(floatn x, floatn result) {
  _Pragma("unroll 1") for (int i = 0; i < N; i++)
    if (fabs(LANES(float, x)[i]) > 0x1p24f) LANES(float, result)[i] = __builtin_NAME(LANES(float, x)[i]);
  return result;
}
BUILTIN floatn NAME(floatn x) {
  const floatn result = _veles_near_NAME(x);
  return __builtin_expect(any(as_intn(0x1p24f - fabs(x))), 0) ? _veles_far_NAME(x, result) : result;
}

#for SPACE in __private __global __local
BUILTIN floatn sincos(floatn x, SPACE floatn* cosine) {
  *cosine = cos(x);
  return sin(x);
}

// sin((|x| + phase) π). Floats from 2^24 on are all even, and adding 0 makes every zero positive.
BUILTIN doublen _veles_wave_pi(floatn x, double phase) {
  const doublen a = convert_doublen(fabs(x) < 0x1p24f ? fabs(x) : x - x) + phase, rounded = a + WIDE_ROUNDER;
  return _veles_sine((a - (rounded - WIDE_ROUNDER)) * M_PI, rounded) + 0.0;
}

BUILTIN floatn sinpi(floatn x) { return convert_floatn(_veles_wave_pi(x, 0.0)) * copysign((floatn)1.0f, x); }

BUILTIN floatn cospi(floatn x) { return convert_floatn(_veles_wave_pi(x, 0.5)); }

BUILTIN floatn tanpi(floatn x) {
  return convert_floatn(_veles_wave_pi(x, 0.0) / _veles_wave_pi(x, 0.5)) * copysign((floatn)1.0f, x);
}
