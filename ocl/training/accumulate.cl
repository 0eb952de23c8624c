// Adds one unit's share to a gradient of COUNT values, or with adding[0] == 0 starts the sum. A step is one vector.

#include "vectors.cl"

KERNEL accumulate(IN(float) share, IN(int) adding, OUT(float) gradient) {
  FOR_EACH(i, VECTORS(COUNT)) {
    const vec earlier = adding[0] ? load_row(gradient, i * WIDTH, COUNT) : (vec)(0.0f);
    store_row(gradient, i * WIDTH, COUNT, earlier + load_row(share, i * WIDTH, COUNT));
  }
}
