// Half the squared difference up to DELTA, and from there a straight line. NaN stays NaN.

FUNCTION vec slope(vec x, vec target) {
  return x - target > DELTA ? (vec)(DELTA) : x - target < -DELTA ? (vec)(-DELTA) : x - target;
}

FUNCTION vec loss_of(vec x, vec target) { return slope(x, target) * (x - target - 0.5f * slope(x, target)); }
