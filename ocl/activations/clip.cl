// x held between LOW and HIGH, written so that NaN passes through.

FUNCTION vec activate(vec x) { return x < LOW ? (vec)(LOW) : x > HIGH ? (vec)(HIGH) : x; }

FUNCTION vec slope(vec x, vec y) { return y <= LOW || y >= HIGH ? (vec)(0.0f) : (vec)(1.0f); }
