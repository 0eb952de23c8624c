// Macros for the other files here. They are undefined again before a kernel's source.

#define BUILTIN static inline __attribute__((overloadable, always_inline))

// For rare paths, which shouldn't swell the loops that might take them.
#define OUTLINED static __attribute__((overloadable, noinline))

// A variable's lanes as an array. A scalar has one.
#define LANES(type, x) ((type*)&x)

#define BITS(type) (8 * (int)sizeof(type))
#define GREATEST(type) ((type)(~0UL >> (64 - BITS(type) + ((type)-1 < 0))))
#define LEAST(type) ((type)~GREATEST(type))

// Adding one of these to a small number rounds it to an integer, which the sum's low bits then hold.
#define ROUNDER 0x1.8p23f
#define WIDE_ROUNDER 0x1.8p52

// ln 2, with a head whose product with any exponent of a double is exact.
#define LN2_HEAD 0x1.62e42fefa2p-1
#define LN2_TAIL 7.371002565167799e-13
