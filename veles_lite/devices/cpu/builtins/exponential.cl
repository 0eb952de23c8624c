// Exponentials, logarithms, and the functions made of them, without branches.
//
// Each polynomial is a minimax fit on the range given. Products that must be exact are so without FMA too: a constant
// is split into a head of few bits and a tail. Rarer functions work in doubles, which makes them short.

// Bounds that let NaN through.
BUILTIN floatn _veles_within(floatn x, float low, float high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

// p × 2^k, where `rounded` is k + ROUNDER + 254 and k has the sign of x. Two factors reach denormals and infinity.
// The first is zero at k = -151, so a deep underflow, as of masked logits, does no slow denormal arithmetic.
BUILTIN floatn _veles_scale(floatn p, floatn rounded, floatn x) {
  const floatn second = as_intn(x) < 0 ? (floatn)0x1p-24f : 2.0f;
  return p * as_floatn((as_uintn(rounded) << 23) - as_uintn(second)) * second;
}

// x - k ln 2
BUILTIN floatn _veles_less_ln2(floatn x, floatn k) { return x - k * 0x1.62e4p-1f - k * 1.4286068e-6f; }

// e^r - 1, for |r| <= ln 2 / 2
BUILTIN floatn _veles_small_expm1(floatn r) {
  return r * r * (0.49999997f + r * (0.16666546f + r * (0.041667435f + r * (0.008366259f + r * 0.0013870646f)))) + r;
}

// The hot one, so its polynomial is a degree shorter than the one above.
BUILTIN floatn exp(floatn x) {
  x = _veles_within(x, -104.5f, 89.0f);
  const floatn rounded = x * M_LOG2E_F + (ROUNDER + 254), r = _veles_less_ln2(x, rounded - (ROUNDER + 254));
  const floatn p = 0.9999997f + r * (0.49999148f + r * (0.16667649f + r * (0.04189816f + r * 0.008289624f)));
  return _veles_scale(1.0f + r * p, rounded, x);
}

BUILTIN floatn exp2(floatn x) {
  x = _veles_within(x, -151.0f, 128.0f);
  const floatn rounded = x + (ROUNDER + 254), r = x - (rounded - (ROUNDER + 254));
  return _veles_scale(1.0f + _veles_small_expm1(r * M_LN2_F), rounded, x);
}

BUILTIN floatn exp10(floatn x) {
  x = _veles_within(x, -45.4f, 38.6f);
  const floatn rounded = x * (float)(M_LN10 / M_LN2) + (ROUNDER + 254), k = rounded - (ROUNDER + 254);
  const floatn r = x - k * 0x1.344p-2f - k * 4.605039e-6f;
  return _veles_scale(1.0f + _veles_small_expm1(r * M_LN10_F), rounded, x);
}

// 2^k (e^r - 1) + (2^k - 1), worked out at half its size since k can be 128.
BUILTIN floatn expm1(floatn x) {
  x = _veles_within(x, -20.0f, 89.0f);
  const floatn rounded = x * M_LOG2E_F + (ROUNDER + 126), r = _veles_less_ln2(x, rounded - (ROUNDER + 126));
  const floatn half_power = as_floatn(as_uintn(rounded) << 23);
  const floatn result = 2.0f * (_veles_small_expm1(r) * half_power + (half_power - 0.5f));
  return fabs(x) < 0x1p-25f ? x : result;
}

// 2^x to nine digits, as far as floats reach.
BUILTIN doublen _veles_wide_exp2(doublen x) {
  x = x < -200.0 ? -200.0 : x;
  x = x > 200.0 ? 200.0 : x;
  const doublen rounded = x + (WIDE_ROUNDER + 1023), r = x - (rounded - (WIDE_ROUNDER + 1023));
  doublen p = 0.00961805703722 + r * (0.001333366953368 + r * (1.546132983558e-4 + r * 1.525270084719e-5));
  p = 0.6931471805816 + r * (0.2402265092005 + r * (0.05550410727496 + r * p));
  return (1.0 + r * p) * as_doublen(as_ulongn(rounded) << 52);
}

// The f and k of x = (1 + f) 2^k, with 1 + f between √½ and √2, for a finite x > 0.
BUILTIN floatn _veles_split(floatn x, floatn* k) {
  const uintn bits = as_uintn(x < FLT_MIN ? x * 0x1p23f : x);
  const intn exponent = as_intn(bits - as_uint(M_SQRT1_2_F)) >> 23;
  *k = convert_floatn(exponent) - (x < FLT_MIN ? (floatn)23.0f : 0.0f);
  return as_floatn(bits - (as_uintn(exponent) << 23)) - 1.0f;
}

// ln(1 + f) - f, for such an f
BUILTIN floatn _veles_log_tail(floatn f) {
  const floatn p = -0.16608599f + f * (0.14176227f + f * (-0.13241404f + f * (0.12942311f + f * -0.07674254f)));
  return f * f * (-0.49999988f + f * (0.33333322f + f * (-0.2500161f + f * (0.20002225f + f * p))));
}

// `result` where x is finite and positive, and elsewhere what every logarithm gives.
BUILTIN floatn _veles_log_edges(floatn x, floatn result) {
  return x > 0.0f ? (x < INFINITY ? result : x) : x == 0.0f ? (floatn)-INFINITY : NAN;
}

BUILTIN floatn log(floatn x) {
  floatn k;
  const floatn f = _veles_split(x, &k);
  return _veles_log_edges(x, k * M_LN2_F + (f + _veles_log_tail(f)));
}

BUILTIN floatn log2(floatn x) {
  floatn k;
  const floatn f = _veles_split(x, &k);
  return _veles_log_edges(x, k + (f * M_LOG2E_F + _veles_log_tail(f) * M_LOG2E_F));
}

BUILTIN floatn log10(floatn x) {
  floatn k;
  const floatn f = _veles_split(x, &k), tail = _veles_log_tail(f) * M_LOG10E_F + k * 4.605039e-6f;
  return _veles_log_edges(x, k * 0x1.344p-2f + (f * M_LOG10E_F + tail));
}

// What the sum 1 + x rounds away is put back, to first order.
BUILTIN floatn log1p(floatn x) {
  floatn k;
  const floatn sum = 1.0f + x, lost = x - (sum - 1.0f), f = _veles_split(sum, &k);
  return sum == 1.0f ? x : _veles_log_edges(sum, k * M_LN2_F + (f + (_veles_log_tail(f) + lost / sum)));
}

// |x|^y. The logarithm is a series in s = f / (2 + f), and needs eleven digits since y magnifies its error.
BUILTIN floatn _veles_power(floatn x, doublen y) {
  floatn k;
  const doublen f = convert_doublen(_veles_split(fabs(x), &k)), s = f / (2.0 + f), u = s * s;
  const doublen p = 0.9617966733818 + u * (0.5770835799553 + u * (0.4116729513248 + u * 0.3407265172037));
  const doublen logarithm = s * (2.88539008179 + u * p) + convert_doublen(_veles_log_edges(fabs(x), k));
  return convert_floatn(_veles_wide_exp2(y * logarithm));
}

BUILTIN floatn pow(floatn x, floatn y) {
  const intn whole = trunc(y) == y, odd = whole && trunc(0.5f * y) != 0.5f * y;
  const floatn size = _veles_power(x, convert_doublen(y));
  const floatn result = x < 0.0f && isfinite(x) && !whole ? NAN : odd ? copysign(size, x) : size;
  return y == 0.0f || x == 1.0f || (x == -1.0f && isinf(y)) ? 1.0f : result;
}

BUILTIN floatn powr(floatn x, floatn y) { return x < 0.0f ? NAN : _veles_power(x, convert_doublen(y)); }

BUILTIN floatn pown(floatn x, intn k) {
  const floatn size = _veles_power(x, convert_doublen(k));
  return k == 0 ? 1.0f : (k & 1) != 0 ? copysign(size, x) : size;
}

BUILTIN floatn rootn(floatn x, intn k) {
  const floatn size = _veles_power(x, 1.0 / convert_doublen(k));
  return (k & 1) != 0 ? copysign(size, x) : k == 0 || x < 0.0f ? NAN : size;
}

BUILTIN floatn cosh(floatn x) {
  const doublen e = _veles_wide_exp2(convert_doublen(fabs(x)) * M_LOG2E);
  return convert_floatn(0.5 * (e + 1.0 / e));
}

BUILTIN floatn sinh(floatn x) {
  const doublen e = _veles_wide_exp2(convert_doublen(fabs(x)) * M_LOG2E);
  return fabs(x) < 0x1p-12f ? x : copysign(convert_floatn(0.5 * (e - 1.0 / e)), x);
}

// Below 0.625 the formula with exp would cancel. At 10 it gives 1.
BUILTIN floatn tanh(floatn x) {
  const floatn a = _veles_within(fabs(x), 0.0f, 10.0f), u = a * a;
  const floatn p = -0.3333328f + u * (0.13331406f + u * (-0.053736515f + u * (0.020628167f + u * -0.005692296f)));
  return copysign(a < 0.625f ? a * u * p + a : 1.0f - 2.0f / (exp(a + a) + 1.0f), x);
}

// One polynomial is erf(a) / a - 1 up to 1. The other is log2 erfc(a) from there to 4, where erf rounds to 1.
// A GELU waits on that second chain, so it goes by Estrin's scheme, and has a power of two without range checks.
BUILTIN floatn erf(floatn x) {
  const floatn a = fabs(x) > 4.0f ? 4.0f : fabs(x), u = a * a, d = a - 1.0f, d2 = d * d;
  floatn p = -0.026853347f + u * (0.005187162f + u * (-7.997853e-4f + u * 7.806903e-5f));
  p = 0.12837917f + u * (-0.37612626f + u * (0.11283579f + u * p));
  const floatn high = (0.013970611f + d * -0.002396296f) + d2 * 2.0091873e-4f;
  const floatn q = d2 * ((-1.216399f + d * -0.059711814f) + d2 * high) + (-2.6684167f + d * -3.8072217f);
  const floatn rounded = q + (ROUNDER + 127), r = q - (rounded - (ROUNDER + 127)), r2 = r * r;
  const floatn rest = (0.24022242f + r * 0.055507336f) + r2 * (0.009671517f + r * 0.0013264739f);
  const floatn power = r2 * rest + (1.0f + r * 0.693147f);
  return copysign(a < 1.0f ? a * p + a : 1.0f - power * as_floatn(as_uintn(rounded) << 23), x);
}

// erfc(a) = e^-a² t p(t) with t = 2 / (2 + a), up to 10.5, where it rounds to 0.
BUILTIN floatn erfc(floatn x) {
  const doublen a = convert_doublen(_veles_within(fabs(x), 0.0f, 10.5f)), t = 2.0 / (2.0 + a);
  doublen p = -0.302267809539 + t * (0.38989542166 + t * (-0.1942965982519 + t * 0.03631767689627));
  p = 0.1847008053137 + t * (0.05808915400733 + t * (0.02780124314569 + t * (-0.009901770964257 + t * p)));
  p = 0.2820891866341 + t * (0.2822368200379 + t * (0.2453358747013 + t * p));
  const floatn tail = convert_floatn(_veles_wide_exp2(a * a * -M_LOG2E) * t * p);
  return x < 0.0f ? 2.0f - tail : tail;
}

#for PREFIX in native half
#for NAME in exp exp2 exp10 log log2 log10 powr sqrt rsqrt sin cos tan
#define PREFIX_NAME NAME
