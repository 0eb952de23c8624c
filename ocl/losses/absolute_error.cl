// The distance. Its slope is 0 where there is none, and NaN stays NaN.

FUNCTION vec loss_of(vec x, vec target) { return fabs(x - target); }

FUNCTION vec slope(vec x, vec target) { return x > target ? (vec)(1.0f) : x < target ? (vec)(-1.0f) : x - target; }
