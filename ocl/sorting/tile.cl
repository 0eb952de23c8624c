// Sorts and merges in SLOTS vectors of local memory, which hold tiles of 2^TILE_BITS vectors of keys.
// The vectors for which IS_PADDING(i) holds, in this `job`, have the largest key, and are passed over.

#include "sorting/network.cl"

#if CPU_SHAPES
// Gaps keep the vectors of a bundle out of each other's cache sets.
#define SLOT(i) ((i) + ((i) >> DEPTH))
#define TILE_ROOM SLOT(SLOTS)
#define SLOT_IN_BUNDLE(number, i) (SLOT((number) * BUNDLE) + (i))
#else
// However far apart a pass takes a bundle's keys, this gives each of 32 neighbouring work-items a bank of its own.
#define SLOT(i) ((i) ^ ((i) >> DEPTH & 31))
#define TILE_ROOM SLOTS
#define SLOT_IN_BUNDLE(number, i) (SLOT((number) * BUNDLE) ^ (i))
#endif
#define FOR_SHARE(i, count) for (int i = LOCAL_ID; i < (count); i += GROUP_SIZE)

FUNCTION void spread_pass(LOCAL KEYS* tile, int job, int low, int steps, bool mirrors) {
  FOR_SHARE(number, SLOTS / BUNDLE) if (!IS_PADDING(spread_place(number, 0, low, mirrors))) {
    KEYS bundle[BUNDLE];
    UNROLLED(i, BUNDLE) bundle[i] = tile[SLOT(spread_place(number, i, low, mirrors))];
    order_spread(bundle, steps, mirrors);
    UNROLLED(i, BUNDLE) tile[SLOT(spread_place(number, i, low, mirrors))] = bundle[i];
  }
  BARRIER();
}

FUNCTION void neighbours_pass(LOCAL KEYS* tile, int job, bool sorts) {
  FOR_SHARE(number, SLOTS / BUNDLE) if (!IS_PADDING(number * BUNDLE)) {
    KEYS bundle[BUNDLE];
    UNROLLED(i, BUNDLE) bundle[i] = tile[SLOT_IN_BUNDLE(number, i)];
    if (sorts) sort_bundle(bundle, TILE_BITS);
    else merge_bundle(bundle, DEPTH);
    UNROLLED(i, BUNDLE) tile[SLOT_IN_BUNDLE(number, i)] = bundle[i];
  }
  BARRIER();
}

// The steps at distances below 2^bits vectors. The first pass takes those that fill no whole one.
FUNCTION void merge(LOCAL KEYS* tile, int job, int bits, bool mirrors) {
  const int steps = (bits - 1) % DEPTH + 1;
  spread_pass(tile, job, bits - DEPTH, steps, mirrors);
  ROLLED(pass, (bits - steps) / DEPTH - 1) spread_pass(tile, job, bits - steps - (pass + 1) * DEPTH, DEPTH, false);
  neighbours_pass(tile, job, false);
}

FUNCTION void sort_each_tile(LOCAL KEYS* tile, int job) {
  neighbours_pass(tile, job, true);
  ROLLED(level, TILE_BITS - DEPTH) merge(tile, job, DEPTH + 1 + level, true);
}
