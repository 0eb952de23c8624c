// x times the normal distribution's probability of a value below x.

FUNCTION vec probability_below(vec x) { return 0.5f * (1.0f + erf(x * 0.70710678f)); }

FUNCTION vec activate(vec x) { return x * probability_below(x); }

FUNCTION vec slope(vec x, vec y) { return probability_below(x) + x * exp(-0.5f * x * x) * 0.39894228f; }
