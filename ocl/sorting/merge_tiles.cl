// So many STEPS of a merge that reach across tiles, in place, on ROWS rows of COUNT vectors of keys.
//
// A work-item takes one of a row's BUNDLES at a time, whose vectors are 2^LOW apart. MIRRORS marks a merge's first pass.

#include "sorting/network.cl"

KERNEL merge_tiles(OUT(KEY) keys) {
  FOR_EACH(job, ROWS * BUNDLES) {
    GLOBAL KEY* row = keys + job / BUNDLES * COUNT * WIDTH;
    KEYS bundle[BUNDLE];
    UNROLLED(i, BUNDLE) {
      const int place = spread_place(job % BUNDLES, i, LOW, MIRRORS);
      bundle[i] = place < COUNT ? LOAD_KEYS(row + place * WIDTH) : (KEYS)(LARGEST_KEY);
    }
    order_spread(bundle, STEPS, MIRRORS);
    UNROLLED(i, BUNDLE) {
      const int place = spread_place(job % BUNDLES, i, LOW, MIRRORS);
      if (place < COUNT) STORE_KEYS(row + place * WIDTH, bundle[i]);
    }
  }
}
