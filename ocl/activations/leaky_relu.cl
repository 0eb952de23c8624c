// x above zero, and LEAK * x below.

FUNCTION vec activate(vec x) { return x < 0.0f ? LEAK * x : x; }

FUNCTION vec slope(vec x, vec y) { return y <= 0.0f ? (vec)(LEAK) : (vec)(1.0f); }
