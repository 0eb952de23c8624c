// 1 / (1 + exp(-x))

#include "activations/squashing.cl"

FUNCTION vec activate(vec x) { return logistic(x); }

FUNCTION vec slope(vec x, vec y) { return y * (1.0f - y); }
