// The hyperbolic tangent.

FUNCTION vec activate(vec x) { return tanh(x); }

FUNCTION vec slope(vec x, vec y) { return 1.0f - y * y; }
