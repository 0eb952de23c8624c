// RMSprop. The moments are the running mean of the gradient's square, and with MOMENTUM the velocity.

FUNCTION vec direction(vec gradient, vec* moments, const float* corrections) {
  moments[0] += SQUARE_RATE * (gradient * gradient - moments[0]);
  const vec scaled = gradient / (sqrt(moments[0]) + EPSILON);
  if (MOMENTS == 1) return scaled;
  return moments[1] = MOMENTUM * moments[1] + scaled;
}
