// Gradient descent with MOMENTUM and NESTEROV. The one moment is the velocity.

FUNCTION vec direction(vec gradient, vec* moments, const float* corrections) {
  if (MOMENTS == 0) return gradient;
  moments[0] = MOMENTUM * moments[0] + gradient;
  return NESTEROV ? gradient + MOMENTUM * moments[0] : moments[0];
}
