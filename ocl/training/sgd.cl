// Gradient descent with MOMENTUM, NESTEROV and WEIGHT_DECAY. The one moment is the velocity.

FUNCTION vec update(vec weight, vec gradient, vec* moments, const float* rates) {
  if (WEIGHT_DECAY != 0.0f) gradient += WEIGHT_DECAY * weight;
#if MOMENTS
  moments[0] = MOMENTUM * moments[0] + gradient;
  gradient = NESTEROV ? gradient + MOMENTUM * moments[0] : moments[0];
#endif
  return weight - rates[0] * gradient;
}
