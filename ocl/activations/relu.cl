// max(x, 0), written so that NaN passes through.

FUNCTION vec activate(vec x) { return x < 0.0f ? (vec)(0.0f) : x; }

FUNCTION vec slope(vec x, vec y) { return y <= 0.0f ? (vec)(0.0f) : (vec)(1.0f); }
