// |x| - VALLEY_DEPTH: it falls and then rises, and its slope doesn't follow from its value.

FUNCTION vec activate(vec x) { return fabs(x) - VALLEY_DEPTH; }

FUNCTION vec slope(vec x, vec y) { return x < 0.0f ? (vec)(-1.0f) : (vec)(1.0f); }
