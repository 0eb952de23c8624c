// 1 / (1 + exp(-x)). Where exp overflows, the quotient is the right limit.

FUNCTION vec activate(vec x) { return 1.0f / (1.0f + exp(-x)); }

FUNCTION vec slope(vec x, vec y) { return y * (1.0f - y); }
