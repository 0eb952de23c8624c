// Adam. The moments are running means of the gradient and of its square.
// The host folds both bias corrections into a factor, and into what is added to the root.

FUNCTION vec direction(vec gradient, vec* moments, const float* corrections) {
  moments[0] += MEAN_RATE * (gradient - moments[0]);
  moments[1] += SQUARE_RATE * (gradient * gradient - moments[1]);
  return corrections[0] * moments[0] / (sqrt(moments[1]) + corrections[1]);
}
