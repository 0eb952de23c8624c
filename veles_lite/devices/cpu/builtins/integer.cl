// Integer functions. common.cl has min, max and clamp.

#for TYPE in integers
BUILTIN UTYPEn abs_diff(TYPEn x, TYPEn y) { return x > y ? as_UTYPEn(x) - as_UTYPEn(y) : as_UTYPEn(y) - as_UTYPEn(x); }

#for TYPE in integers
BUILTIN UTYPEn abs(TYPEn x) { return x < (TYPEn)0 ? -as_UTYPEn(x) : as_UTYPEn(x); }

#for TYPE in integers
#for NAME in add_sat sub_sat
BUILTIN TYPEn NAME(TYPEn x, TYPEn y) { return __builtin_elementwise_NAME(x, y); }

#for TYPE in integers
BUILTIN TYPEn hadd(TYPEn x, TYPEn y) { return (x & y) + ((x ^ y) >> 1); }

#for TYPE in integers
BUILTIN TYPEn rhadd(TYPEn x, TYPEn y) { return (x | y) - ((x ^ y) >> 1); }

#for TYPE in integers
BUILTIN TYPEn popcount(TYPEn x) { return __builtin_elementwise_popcount(x); }

#for TYPE in integers
BUILTIN TYPEn clz(TYPEn x) { return __builtin_elementwise_clzg(x, (TYPEn)(TYPE)BITS(TYPE)); }

#for TYPE in integers
BUILTIN TYPEn rotate(TYPEn x, TYPEn count) { return __builtin_elementwise_fshl(x, x, count); }

#for TYPE in char uchar short ushort int uint
BUILTIN TYPEn mul_hi(TYPEn x, TYPEn y) { return convert_TYPEn(convert_ulongn(x) * convert_ulongn(y) >> BITS(TYPE)); }

#for TYPE in long ulong
BUILTIN TYPEn mul_hi(TYPEn x, TYPEn y) {
  for (int i = 0; i < N; i++) LANES(TYPE, x)[i] = (__uint128_t)LANES(TYPE, x)[i] * LANES(TYPE, y)[i] >> 64;
  return x;
}

#for TYPE in integers
BUILTIN TYPEn mad_hi(TYPEn x, TYPEn y, TYPEn z) { return mul_hi(x, y) + z; }

#for TYPE in char uchar short ushort int uint long
BUILTIN TYPEn mad_sat(TYPEn x, TYPEn y, TYPEn z) {
  for (int i = 0; i < N; i++) {
    const __int128_t exact = (__int128_t)LANES(TYPE, x)[i] * LANES(TYPE, y)[i] + LANES(TYPE, z)[i];
    LANES(TYPE, x)[i] = exact < LEAST(TYPE) ? LEAST(TYPE) : exact > GREATEST(TYPE) ? GREATEST(TYPE) : exact;
  }
  return x;
}

#for TYPE in ulong
BUILTIN TYPEn mad_sat(TYPEn x, TYPEn y, TYPEn z) { return mul_hi(x, y) != 0 ? (TYPEn)ULONG_MAX : add_sat(x * y, z); }

#for TYPE in int uint
BUILTIN TYPEn mul24(TYPEn x, TYPEn y) { return as_TYPEn(as_uintn(x) * as_uintn(y)); }

#for TYPE in int uint
BUILTIN TYPEn mad24(TYPEn x, TYPEn y, TYPEn z) { return mul24(x, y) + z; }

BUILTIN shortn upsample(charn high, ucharn low) { return convert_shortn(high) << 8 | convert_shortn(low); }
BUILTIN ushortn upsample(ucharn high, ucharn low) { return convert_ushortn(high) << 8 | convert_ushortn(low); }
BUILTIN intn upsample(shortn high, ushortn low) { return convert_intn(high) << 16 | convert_intn(low); }
BUILTIN uintn upsample(ushortn high, ushortn low) { return convert_uintn(high) << 16 | convert_uintn(low); }
BUILTIN longn upsample(intn high, uintn low) { return convert_longn(high) << 32 | convert_longn(low); }
BUILTIN ulongn upsample(uintn high, uintn low) { return convert_ulongn(high) << 32 | convert_ulongn(low); }
