// x above zero, and ALPHA * (exp(x) - 1) below.

FUNCTION vec activate(vec x) { return x <= 0.0f ? ALPHA * expm1(x) : x; }

FUNCTION vec slope(vec x, vec y) { return y <= 0.0f ? y + ALPHA : (vec)(1.0f); }
