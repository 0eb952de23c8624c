// The squared difference.

FUNCTION vec loss_of(vec x, vec target) { return (x - target) * (x - target); }

FUNCTION vec slope(vec x, vec target) { return 2.0f * (x - target); }
