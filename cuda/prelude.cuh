// The kernel dialect, in CUDA C++. It stands in for ocl/prelude.cl, and needs no headers, since NVRTC has none.

// Room for two groups on a multiprocessor lets one compute while the other waits at a barrier.
#define KERNEL extern "C" __global__ __launch_bounds__(GROUP_SIZE, GROUP_SIZE <= 256 ? 2 : 1) void
#define FUNCTION static __device__ __forceinline__

#define GLOBAL
#define IN(type) const type* __restrict__
#define OUT(type) type* __restrict__
#define LOCAL_ARRAY __shared__ __align__(16)
#define WIDE_LOCAL_ARRAY __shared__ __align__(32)
// The launch's `dynamic_local_bytes`, which may be more than the 48 KB that other arrays can have.
#define DYNAMIC_LOCAL_BYTES(name) \
  extern __shared__ __align__(128) char name[]; static_assert(LOCAL_BYTES > 0, "the launch has no dynamic_local_bytes")
#define LOCAL
// Said of a kernel's argument, it lets the compiler merge four neighbouring loads or stores into one.
#define ALIGNED(type, name) name = (type*)__builtin_assume_aligned(name, 16);

#define GLOBAL_ID ((int)(blockIdx.x * GROUP_SIZE + threadIdx.x))
#define GROUP_ID ((int)blockIdx.x)
#define GROUP_COUNT ((int)gridDim.x)
#define LOCAL_ID ((int)threadIdx.x)
#define BARRIER() __syncthreads()

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
// On Windows, a plain long has 32 bits.
typedef unsigned long long ulong;
#define LONG long long
#define long4 longlong4
#define ulong4 ulonglong4

#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#endif
#define as_int __float_as_int
#define as_float __int_as_float
#define popcount __popc
#define atomic_max atomicMax
#define atomic_add atomicAdd

// The driver takes a launch's arguments as bare bytes, so the compiler has to check them.
template <class... Types>
struct ArgumentCount { char one_more[sizeof...(Types) + 1]; };
template <class... Types>
__device__ ArgumentCount<Types...> count_pointers(void (*)(Types*...));
#define ENTRY(name, count, argument_list) \
  static_assert(sizeof(count_pointers(name)) == count + 1, "kernel " #name " gets " #count " arguments, all pointers");

#include "loops.cl"
