// The types that clang leaves to a header.

// For Arm, clang denies that there are doubles until it is told.
#ifndef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : begin
#pragma OPENCL EXTENSION cl_khr_fp64 : end
#define cl_khr_fp64 1
#endif

#for TYPE in char short int long
typedef unsigned TYPE UTYPE;

#for TYPE in numbers
#if N > 1
typedef TYPE TYPEn __attribute__((ext_vector_type(N)));
#endif

// Not __SIZE_TYPE__, which on Windows is long long: 128 bits, in OpenCL.
typedef ulong size_t;
typedef long ptrdiff_t;
typedef long intptr_t;
typedef ulong uintptr_t;
