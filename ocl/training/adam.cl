// Adam. The moments are running means of the gradient and of its square.
// The host folds both bias corrections into `rates`: the step size, and what is added to the root.

FUNCTION vec update(vec weight, vec gradient, vec* moments, const float* rates) {
  if (WEIGHT_DECAY != 0.0f) gradient += WEIGHT_DECAY * weight;
  moments[0] += MEAN_SHARE * (gradient - moments[0]);
  moments[1] += SQUARE_SHARE * (gradient * gradient - moments[1]);
  return weight - rates[0] * moments[0] / (sqrt(moments[1]) + rates[1]);
}
