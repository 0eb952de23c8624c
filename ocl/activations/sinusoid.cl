// The sine.

FUNCTION vec activate(vec x) { return sin(x); }

FUNCTION vec slope(vec x, vec y) { return cos(x); }
