// log(1 + exp(x)), written so that exp never overflows.

FUNCTION vec activate(vec x) { return (x < 0.0f ? (vec)(0.0f) : x) + log1p(exp(-fabs(x))); }

FUNCTION vec slope(vec x, vec y) { return -expm1(-y); }
