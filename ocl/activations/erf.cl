// The error function.

FUNCTION vec activate(vec x) { return erf(x); }

FUNCTION vec slope(vec x, vec y) { return 1.12837917f * exp(-x * x); }
