// The elementary functions of doubles, without branches. Only a source that spells `double` gets them.
//
// Each polynomial is a minimax fit on the range given. Products that must be exact are so without FMA too: their
// factors are cut down to a head of few bits.

#for TYPE in doubles
BUILTIN doublen _veles_head(doublen x, int bits) { return as_doublen(as_ulongn(x) & ~0UL << (53 - bits)); }

// Bounds that let NaN through.
#for TYPE in doubles
BUILTIN doublen _veles_held(doublen x, double low, double high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

// e^(x - k ln 2 + tail) - 1, where that exponent is at most ln 2 / 2 from zero.
#for TYPE in doubles
BUILTIN doublen _veles_reduced_expm1(doublen x, doublen k, doublen tail) {
  const doublen exact = x - k * LN2_HEAD, rest = tail - k * LN2_TAIL, r = exact + rest, u = r * r;
  doublen even = 2.480158736052726e-5 + u * (2.755724279318283e-7 + u * 2.092443173242266e-9);
  doublen odd = 1.9841269886490957e-4 + u * (2.7557243817366908e-6 + u * 2.510918162842766e-8);
  even = 0.5 + u * (0.0416666666666667 + u * (0.001388888888886684 + u * even));
  odd = 0.16666666666666677 + u * (0.008333333333321497 + u * odd);
  return exact + (u * (r * odd + even) + rest);
}

// e^(x + tail), for a tiny tail. Two factors reach denormals and infinity, as in _veles_scale.
#for TYPE in doubles
BUILTIN doublen _veles_exp_of_sum(doublen x, doublen tail) {
  x = _veles_held(x, -745.7, 710.0);
  const doublen rounded = x * M_LOG2E + (WIDE_ROUNDER + 2046), second = x < 0.0 ? (doublen)0x1p-53 : 2.0;
  const doublen p = 1.0 + _veles_reduced_expm1(x, rounded - (WIDE_ROUNDER + 2046), tail);
  return p * as_doublen((as_ulongn(rounded) << 52) - as_ulongn(second)) * second;
}

#for TYPE in doubles
BUILTIN doublen exp(doublen x) { return _veles_exp_of_sum(x, (doublen)0.0); }

// 2^k (e^r - 1) + (2^k - 1), worked out at half its size since k can be 1024.
#for TYPE in doubles
BUILTIN doublen expm1(doublen x) {
  x = _veles_held(x, -40.0, 710.0);
  const doublen rounded = x * M_LOG2E + (WIDE_ROUNDER + 1022), half_power = as_doublen(as_ulongn(rounded) << 52);
  const doublen small = _veles_reduced_expm1(x, rounded - (WIDE_ROUNDER + 1022), (doublen)0.0);
  return fabs(x) < 0x1p-54 ? x : 2.0 * (small * half_power + (half_power - 0.5));
}

#for TYPE in doubles
BUILTIN doublen tanh(doublen x) {
  const doublen e = expm1(2.0 * _veles_held(fabs(x), 0.0, 20.0));
  return copysign(e / (e + 2.0), x);
}

// The f and k of x = (1 + f) 2^k, with 1 + f between √½ and √2, for a finite x > 0.
#for TYPE in doubles
BUILTIN doublen _veles_wide_split(doublen x, doublen* k) {
  const ulongn bits = as_ulongn(x < DBL_MIN ? x * 0x1p52 : x) + (as_ulong(1.0) - as_ulong(M_SQRT1_2));
  *k = as_doublen(bits >> 52 | as_ulong(0x1p52)) - (x < DBL_MIN ? (doublen)(0x1p52 + 1075) : 0x1p52 + 1023);
  return as_doublen((bits & ~0UL >> 12) + as_ulong(M_SQRT1_2)) - 1.0;
}

// ln(1 + f) is 2 atanh s, with s = f / (2 + f). This is what follows 2s + 2s³ / 3 in its series, over s^5, for u = s².
#for TYPE in doubles
BUILTIN doublen _veles_atanh_rest(doublen u) {
  doublen p = 0.15386760515431025 + u * (0.13256745504287065 + u * 0.1319698576384725);
  p = 0.22222222520777402 + u * (0.18181784295621345 + u * p);
  return 0.40000000000002267 + u * (0.28571428570094487 + u * p);
}

// ln(1 + f) - f, for such an f
#for TYPE in doubles
BUILTIN doublen _veles_wide_log_tail(doublen f) {
  const doublen s = f / (2.0 + f), u = s * s, half_square = 0.5 * f * f;
  return s * (u * (2.0 / 3 + u * _veles_atanh_rest(u)) + half_square) - half_square;
}

// `result` where x is finite and positive, and elsewhere what every logarithm gives.
#for TYPE in doubles
BUILTIN doublen _veles_wide_log_edges(doublen x, doublen result) {
  return x > 0.0 ? (x < HUGE_VAL ? result : x) : x == 0.0 ? (doublen)-HUGE_VAL : (double)NAN;
}

#for TYPE in doubles
BUILTIN doublen log(doublen x) {
  doublen k;
  const doublen f = _veles_wide_split(x, &k);
  return _veles_wide_log_edges(x, k * LN2_HEAD + (f + (k * LN2_TAIL + _veles_wide_log_tail(f))));
}

#for TYPE in doubles
BUILTIN doublen log2(doublen x) {
  doublen k;
  const doublen f = _veles_wide_split(x, &k);
  return _veles_wide_log_edges(x, k + (f * M_LOG2E + _veles_wide_log_tail(f) * M_LOG2E));
}

// What the sum 1 + x rounds away is put back, to first order.
#for TYPE in doubles
BUILTIN doublen log1p(doublen x) {
  doublen k;
  const doublen sum = 1.0 + x, lost = x - (sum - 1.0), f = _veles_wide_split(sum, &k);
  const doublen tail = k * LN2_TAIL + (_veles_wide_log_tail(f) + lost / sum);
  return sum == 1.0 ? x : _veles_wide_log_edges(sum, k * LN2_HEAD + (f + tail));
}

// ln x to 64 bits, as a head of 26 and a tail. The series begins with the head of s, whose cube is exact.
#for TYPE in doubles
BUILTIN doublen _veles_long_log(doublen x, doublen* tail) {
  doublen k;
  const doublen f = _veles_wide_split(x, &k), inverse = 1.0 / (2.0 + f), f_head = _veles_head(f, 26);
  const doublen s_head = _veles_head(f * inverse, 17);
  const doublen s_tail = (f - 2.0 * s_head - s_head * f_head - s_head * (f - f_head)) * inverse;
  const doublen s = s_head + s_tail, u = s * s, cube = s_head * s_head * s_head, cube_head = _veles_head(cube, 26);
  const doublen cube_tail = cube - cube_head + s_tail * (u + s * s_head + s_head * s_head);
  const doublen whole = k * LN2_HEAD, first = whole + 2.0 * s_head, third = cube_head * 0x1.555555p-1;
  const doublen second = first + third, lost = (whole - first + 2.0 * s_head) + (first - second + third);
  const doublen small = lost + k * LN2_TAIL + cube_head * 9.934107462565104e-9 + cube_tail * (2.0 / 3) + 2.0 * s_tail;
  const doublen rest = small + s * u * u * _veles_atanh_rest(u), head = _veles_head(second + rest, 26);
  *tail = second - head + rest;
  return head;
}

// y magnifies the error of the logarithm by up to 745.
#for TYPE in doubles
BUILTIN doublen pow(doublen x, doublen y) {
  doublen tail;
  const doublen head = _veles_long_log(fabs(x), &tail), y_head = _veles_head(y, 26);
  const doublen rough = y * _veles_wide_log_edges(fabs(x), head);
  const longn in_range = fabs(rough) < 746.0, whole = trunc(y) == y, odd = whole && trunc(0.5 * y) != 0.5 * y;
  const doublen size = _veles_exp_of_sum(in_range ? y_head * head : rough,
                                         in_range ? (y - y_head) * head + y * tail : 0.0);
  const doublen result = x < 0.0 && x > -HUGE_VAL && !whole ? (double)NAN : odd ? copysign(size, x) : size;
  return y == 0.0 || x == 1.0 || (x == -1.0 && fabs(y) == HUGE_VAL) ? 1.0 : result;
}

// One polynomial is erf(a) / a - 1 up to 1. The other is e^a² erfc(a) in t, from there to 6, where erf rounds to 1.
#for TYPE in doubles
BUILTIN doublen erf(doublen x) {
  const doublen a = _veles_held(fabs(x), 0.0, 6.0), u = a * a, t = (a - 2.0) / (a + 2.0);
  doublen p = -1.6209163631534033e-7 + u * (1.3722925758031054e-8 + u * -7.801099010234331e-10);
  p = 1.2055295312501329e-4 + u * (-1.4924744518484713e-5 + u * (1.644751598723832e-6 + u * p));
  p = -0.026866170643275396 + u * (0.005223977607417151 + u * (-8.548325989412662e-4 + u * p));
  p = 0.12837916709551256 + u * (-0.3761263890318355 + u * (0.11283791670945248 + u * p));
  doublen q = 2.7626426262756855e-5 + t * (-2.66003139122888e-5 + t * -1.2634138558145397e-5);
  q = -9.819765302251935e-4 + t * (4.353564414287308e-5 + t * (1.7428777109631104e-4 + t * q));
  q = 0.003732892398517181 + t * (0.0069974617890764135 + t * (-8.471425742915582e-4 + t * q));
  q = -0.42718584741395677 + t * (0.2416581942424668 + t * (-0.0789785810164597 + t * q));
  return copysign(a < 1.0 ? a * p + a : 1.0 - exp(-u) * (0.25539567631050575 + t * q), x);
}

// sin(x + phase × π) for |x| <= 2^24. The first three parts of π have 28 bits, so their products are exact.
#for TYPE in doubles
BUILTIN doublen _veles_wide_wave(doublen x, double phase) {
  const doublen rounded = x * M_1_PI + phase + WIDE_ROUNDER, k = rounded - WIDE_ROUNDER - phase;
  const doublen r = x - k * 0x1.921fb54p1 - k * 0x1.10b461p-29 - k * 0x1.a62633p-57 - k * 3.2892513872648515e-26;
  const doublen u = r * r;
  doublen p = 1.6058943956979859e-10 + u * (-7.643098239291579e-13 + u * 2.72226150054361e-15);
  p = -1.9841269841215295e-4 + u * (2.7557319212135436e-6 + u * (-2.50521069606203e-8 + u * p));
  p = -0.16666666666666666 + u * (0.008333333333333212 + u * p);
  return as_doublen(as_ulongn(r * (u * p) + r) ^ as_ulongn(rounded) << 63);
}

#for TYPE in doubles
BUILTIN doublen _veles_wide_sin(doublen x) { return x == 0.0 ? x : _veles_wide_wave(x, 0.0); }

#for TYPE in doubles
BUILTIN doublen _veles_wide_cos(doublen x) { return fabs(x) < 0x1p-27 ? 1.0 : _veles_wide_wave(x, 0.5); }

// Lanes beyond 2^24 go to the C library.
#for TYPE in doubles
#for NAME in sin cos
OUTLINED doublen _veles_wide_far_NAME(doublen x, doublen result) {
  _Pragma("unroll 1") for (int i = 0; i < N; i++)
    if (fabs(LANES(double, x)[i]) > 0x1p24) LANES(double, result)[i] = __builtin_NAME(LANES(double, x)[i]);
  return result;
}
BUILTIN doublen NAME(doublen x) {
  const doublen result = _veles_wide_NAME(x);
  return __builtin_expect(any(as_longn(0x1p24 - fabs(x))), 0) ? _veles_wide_far_NAME(x, result) : result;
}

// With a quotient below 2^24, each step is exact. That quotient may have rounded up. Other lanes go to the C library.
#for TYPE in doubles
OUTLINED doublen _veles_far_fmod(doublen x, doublen y, doublen is_far, doublen result) {
  _Pragma("unroll 1") for (int i = 0; i < N; i++)
    if (LANES(double, is_far)[i]) LANES(double, result)[i] = __builtin_fmod(LANES(double, x)[i], LANES(double, y)[i]);
  return result;
}
BUILTIN doublen fmod(doublen x, doublen y) {
  const doublen a = fabs(x), b = fabs(y), q = trunc(a / b), head = _veles_head(b, 26);
  const doublen rest = a - q * head - q * (b - head), result = copysign(rest < 0.0 ? rest + b : rest, x);
  const doublen is_far = q < 0x1p24 && a + b < 0x1p1023 ? (doublen)0.0 : -1.0;
  return __builtin_expect(any(as_longn(is_far)), 0) ? _veles_far_fmod(x, y, is_far, result) : result;
}

// A power of two keeps the larger square from overflowing or underflowing.
#for TYPE in doubles
BUILTIN doublen hypot(doublen x, doublen y) {
  const doublen larger = fmax(fabs(x), fabs(y)), one = 1.0;
  const doublen scale = larger > 0x1p500 ? 0x1p-600 : larger < 0x1p-500 ? 0x1p600 : one;
  const doublen inverse = larger > 0x1p500 ? 0x1p600 : larger < 0x1p-500 ? 0x1p-600 : one;
  const doublen a = x * scale, b = y * scale;
  return larger == INFINITY ? larger : __builtin_elementwise_sqrt(a * a + b * b) * inverse;
}

// The rare ones go through the C library lane by lane.
#for TYPE in doubles
#for NAME in tan sinh cosh exp2 log10 erfc
BUILTIN doublen NAME(doublen x) {
  _Pragma("unroll 1") for (int i = 0; i < N; i++) LANES(double, x)[i] = __builtin_NAME(LANES(double, x)[i]);
  return x;
}

#for TYPE in doubles
BUILTIN doublen nextafter(doublen x, doublen y) {
  _Pragma("unroll 1") for (int i = 0; i < N; i++)
    LANES(double, x)[i] = __builtin_nextafter(LANES(double, x)[i], LANES(double, y)[i]);
  return x;
}
