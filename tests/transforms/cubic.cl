FUNCTION vec activate(vec x) { return exp(x * x * x / 9.0f); }

FUNCTION vec slope(vec x, vec y) { return x * x * y / 3.0f; }
