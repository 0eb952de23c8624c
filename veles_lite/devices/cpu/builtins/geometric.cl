// Geometry, in up to four dimensions.

#if N <= 4
BUILTIN float dot(floatn p, floatn q) {
  float sum = LANES(float, p)[0] * LANES(float, q)[0];
  for (int i = 1; i < N; i++) sum += LANES(float, p)[i] * LANES(float, q)[i];
  return sum;
}
#endif

BUILTIN float3 cross(float3 p, float3 q) { return p.yzx * q.zxy - p.zxy * q.yzx; }
BUILTIN float4 cross(float4 p, float4 q) { return (float4)(cross(p.xyz, q.xyz), 0.0f); }

// Squares of floats can't overflow or underflow as doubles.
#if N <= 4
BUILTIN double _veles_norm(floatn p) {
  double sum = 0.0;
  for (int i = 0; i < N; i++) sum += (double)LANES(float, p)[i] * LANES(float, p)[i];
  return __builtin_elementwise_sqrt(sum);
}
#endif

#if N <= 4
BUILTIN float length(floatn p) { return _veles_norm(p); }
#endif

#if N <= 4
BUILTIN float distance(floatn p, floatn q) { return length(p - q); }
#endif

// Infinite coordinates count as 1, and the others beside them as 0.
#if N <= 4
BUILTIN floatn normalize(floatn p) {
  if (_veles_norm(p) == HUGE_VAL) p = isinf(p) ? copysign((floatn)1.0f, p) : 0.0f * p;
  const double norm = _veles_norm(p);
  return norm == 0.0 ? p : convert_floatn(convert_doublen(p) / norm);
}
#endif

#for NAME in length distance normalize
#define fast_NAME NAME
