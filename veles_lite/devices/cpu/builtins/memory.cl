// Unaligned vectors and atomics. Most are macros, so that one text serves every type and address space.

#define _veles_element(p) __typeof_unqual__(*(p))

#if N > 1
#define vloadn(offset, p) ({                                                     \
  _veles_element(p) __attribute__((ext_vector_type(N))) _veles_loaded;           \
  __builtin_memcpy(&_veles_loaded, (p) + N * (size_t)(offset), N * sizeof *(p)); \
  _veles_loaded;                                                                 \
})
#endif

#if N > 1
#define vstoren(value, offset, p) ({                                                   \
  _veles_element(p) __attribute__((ext_vector_type(N))) _veles_stored = (value);       \
  (void)__builtin_memcpy((p) + N * (size_t)(offset), &_veles_stored, N * sizeof *(p)); \
})
#endif

#define prefetch(p, count) __builtin_prefetch((const void*)(size_t)(p))

#for PREFIX in atomic atom
#for NAME in add sub min max and or xor
#define PREFIX_NAME(p, value) __atomic_fetch_NAME(p, value, __ATOMIC_SEQ_CST)

#for PREFIX in atomic atom
#define PREFIX_inc(p) __atomic_fetch_add(p, 1, __ATOMIC_SEQ_CST)
#define PREFIX_dec(p) __atomic_fetch_sub(p, 1, __ATOMIC_SEQ_CST)
#define PREFIX_cmpxchg(p, expected, value) __sync_val_compare_and_swap(p, expected, value)

// This one takes floats too, which clang's doesn't.
#for TYPE in int uint float
#for SPACE in __private __global __local
BUILTIN TYPE atomic_xchg(volatile SPACE TYPE* p, TYPE value) {
  return as_TYPE(__atomic_exchange_n((volatile SPACE uint*)p, as_uint(value), __ATOMIC_SEQ_CST));
}

#define atom_xchg atomic_xchg
