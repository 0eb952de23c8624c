// The hyperbolic tangent.

#include "activations/squashing.cl"

FUNCTION vec activate(vec x) { return hyperbolic(x); }

FUNCTION vec slope(vec x, vec y) { return 1.0f - y * y; }
