// Reorders the axes of each sample. AXES(X) lists the result's, last first, as X(size, its step in the source).
// A step makes one of the COUNT values.

#define TAKE_AXIS(size, step) from += rest % size * step, rest /= size;

KERNEL transpose(IN(float) source, OUT(float) result) {
  FOR_EACH(index, COUNT) {
    int rest = index, from = 0;
    AXES(TAKE_AXIS)
    result[index] = source[from];
  }
}
