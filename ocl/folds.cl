// FOLD(combine, vector) combines each lane with all others, in halves.

#define TRADE(combine, value, lanes) value = combine(value, value.lanes);
#if WIDTH == 16
#define FOLD(c, v) \
  TRADE(c, v, s89abcdef01234567) TRADE(c, v, s45670123cdef89ab) \
  TRADE(c, v, s23016745ab89efcd) TRADE(c, v, s1032547698badcfe)
#elif WIDTH == 8
#define FOLD(c, v) TRADE(c, v, s45670123) TRADE(c, v, s23016745) TRADE(c, v, s10325476)
#elif WIDTH == 4
#define FOLD(c, v) TRADE(c, v, s2301) TRADE(c, v, s1032)
#else
#define FOLD(c, v)
#endif
