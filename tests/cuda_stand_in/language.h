// The CUDA kernel language, for g++. Like NVRTC it includes no library header, which keeps compiles fast.
#include "abi.h"

#define __global__ __attribute__((visibility("default"), noinline))
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// With it, g++ would keep a value in a register across a barrier while another thread changes it.
#define __restrict__

#define STAND_IN_UNCHECKED __attribute__((no_sanitize("thread", "undefined"), noinline))

using stand_in::size_t;

// The scheduler rewrites these at each switch, so to any one thread they are constant.
extern "C" const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

// Vectors

struct __align__(8) float2 {
    float x, y;
};
// It moves in one piece, as on a GPU. g++ would move its members one by one.
struct __align__(16) float4 {
    typedef volatile unsigned __int128 Whole;
    float x, y, z, w;

    float4() = default;
    float4(float x, float y, float z, float w) : x(x), y(y), z(z), w(w) {}
    float4(const float4 &other) { *this = other; }
    void operator=(const float4 &other) { *(Whole *)this = *(const Whole *)&other; }
};
inline float2 make_float2(float x, float y) { return {x, y}; }
#define STAND_IN_FOUR(name, type) \
    struct __align__(16) name {   \
        type x, y, z, w;          \
    };
STAND_IN_FOUR(int4, int) STAND_IN_FOUR(uint4, unsigned) STAND_IN_FOUR(double4, double)
STAND_IN_FOUR(longlong4, long long) STAND_IN_FOUR(ulonglong4, unsigned long long)
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

// Mathematics: the C library's `expf` and `exp`, and the overload `exp(float)`.

#define STAND_IN_UNARY(name)          \
    extern "C" float name##f(float);  \
    extern "C" double name(double);   \
    inline float name(float x) { return name##f(x); }
#define STAND_IN_BINARY(name)                \
    extern "C" float name##f(float, float);  \
    extern "C" double name(double, double);  \
    inline float name(float x, float y) { return name##f(x, y); }

STAND_IN_UNARY(exp) STAND_IN_UNARY(exp2) STAND_IN_UNARY(expm1)
STAND_IN_UNARY(log) STAND_IN_UNARY(log2) STAND_IN_UNARY(log1p)
STAND_IN_UNARY(sin) STAND_IN_UNARY(cos) STAND_IN_UNARY(tanh)
STAND_IN_UNARY(erf) STAND_IN_UNARY(erfc) STAND_IN_UNARY(sqrt) STAND_IN_UNARY(fabs)
STAND_IN_UNARY(floor) STAND_IN_UNARY(ceil) STAND_IN_UNARY(rint) STAND_IN_UNARY(trunc)
STAND_IN_UNARY(tan) STAND_IN_UNARY(asin) STAND_IN_UNARY(acos) STAND_IN_UNARY(atan) STAND_IN_UNARY(log10)
STAND_IN_UNARY(sinh) STAND_IN_UNARY(cosh) STAND_IN_UNARY(asinh) STAND_IN_UNARY(acosh) STAND_IN_UNARY(atanh)
STAND_IN_BINARY(atan2) STAND_IN_BINARY(hypot) STAND_IN_BINARY(nextafter)
STAND_IN_BINARY(fmin) STAND_IN_BINARY(fmax) STAND_IN_BINARY(pow) STAND_IN_BINARY(copysign) STAND_IN_BINARY(fmod)

inline float frexp(float x, int* exponent) { return __builtin_frexpf(x, exponent); }
inline double frexp(double x, int* exponent) { return __builtin_frexp(x, exponent); }
inline float ldexp(float x, int exponent) { return __builtin_ldexpf(x, exponent); }
inline double ldexp(double x, int exponent) { return __builtin_ldexp(x, exponent); }

extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float pow(float x, int y) { return powf(x, y); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> T abs(T x) { return x > 0 ? x : 0 - x; }

// As in CUDA, these ignore a NaN.
template <class A, class B> auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) { return b > a || a != a ? b : a; }

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __popc(unsigned bits) { return bits ? 1 + __popc(bits & bits - 1) : 0; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
template <class T> T __ldg(const T *address) { return *address; }

// Cooperation between threads

#define __syncthreads()                                                   \
    ({                                                                    \
        static constexpr stand_in::Barrier barrier{__FILE__, __LINE__};   \
        stand_in::wait_at(barrier);                                       \
    })

// Threads switch only at barriers and shuffles, so plain code is atomic.
template <class T, class V> STAND_IN_UNCHECKED T atomicAdd(T *address, V value) {
    stand_in::check_atomic(address, sizeof(T));
    T old = *address;
    *address = old + T(value);
    return old;
}

template <class T, class V> STAND_IN_UNCHECKED T atomicMax(T *address, V value) {
    stand_in::check_atomic(address, sizeof(T));
    T old = *address;
    *address = T(value) > old ? T(value) : old;
    return old;
}

namespace stand_in {

inline unsigned lane() {
    return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize;
}

template <class T> T value_of_lane(unsigned mask, T value, unsigned source_lane) {
    unsigned long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = shuffle(mask, bits, source_lane);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

}  // namespace stand_in

template <class T> T __shfl_sync(unsigned mask, T value, unsigned source, unsigned width = warpSize) {
    return stand_in::value_of_lane(mask, value, stand_in::lane() / width * width + source % width);
}

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, unsigned width = warpSize) {
    unsigned lane = stand_in::lane();
    return stand_in::value_of_lane(mask, value, lane % width + delta < width ? lane + delta : lane);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned flip, unsigned width = warpSize) {
    unsigned lane = stand_in::lane(), source = lane ^ flip;
    return stand_in::value_of_lane(mask, value, source / width <= lane / width ? source : lane);
}

#include "tensor_cores.h"
#include "linkage.h"
