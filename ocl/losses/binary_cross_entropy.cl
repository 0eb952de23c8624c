// The cross-entropy of a sigmoid, in a form that can't overflow. is_right and is_bad give 1 or 0.

FUNCTION vec loss_of(vec x, vec target) { return fmax(x, 0.0f) - x * target + log1p(exp(-fabs(x))); }

FUNCTION vec slope(vec x, vec target) { return 1.0f / (1.0f + exp(-x)) - target; }

FUNCTION vec is_right(vec x, vec target) { return (x > 0.0f) == (target > 0.5f) ? (vec)(1.0f) : (vec)(0.0f); }

FUNCTION vec is_bad(vec target) { return target < 0.0f || target > 1.0f ? (vec)(1.0f) : (vec)(0.0f); }
