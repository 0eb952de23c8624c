// The steps of a sort that stay within tiles of 2^TILE_BITS vectors, for ROWS rows of LENGTH values.
//
// The FIRST launch reads the values and sorts each tile. A later one ends the merge that merge_tiles.cl began. The LAST
// writes the result, and the others write `keys`, whose rows are padded to whole vectors.
// A work-group's job is SLOTS vectors, in local memory: one tile, or several short rows.

#include "sorting/keys.cl"
#include "sorting/network.cl"

#define TILE (1 << TILE_BITS)
#define TILES CEIL_DIV(VECTORS(LENGTH), TILE)
// Gaps keep the vectors of a bundle out of each other's cache sets, and neighbouring work-items' out of one bank.
#define SLOT(i) ((i) + ((i) >> DEPTH))
#define ROW_OF(i) (TILES > 1 ? job / TILES : job * (SLOTS / TILE) + (i) / TILE)
#define AT(i) ((job % TILES * TILE + (i) % TILE) * WIDTH)
#define IS_PADDING(i) (ROW_OF(i) >= ROWS || AT(i) >= LENGTH)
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
    UNROLLED(i, BUNDLE) bundle[i] = tile[SLOT(number * BUNDLE) + i];
    if (sorts) sort_bundle(bundle, TILE_BITS);
    else merge_bundle(bundle, DEPTH);
    UNROLLED(i, BUNDLE) tile[SLOT(number * BUNDLE) + i] = bundle[i];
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

KERNEL sort_tiles(IN(VALUE) values, IN(int) order, OUT(KEY) keys, OUT(RESULT) result) {
  TILE_ARRAY KEYS tile[SLOT(SLOTS)];
  FOR_TEAMS(job, CEIL_DIV(ROWS * TILES, SLOTS / TILE)) {
    FOR_SHARE(i, SLOTS) {
      const int row = ROW_OF(i);
      if (IS_PADDING(i)) tile[SLOT(i)] = (KEYS)(LARGEST_KEY);
      else if (FIRST) tile[SLOT(i)] = read_keys(values + row * LENGTH, UPPER ? order + row * LENGTH : order, AT(i));
      else tile[SLOT(i)] = LOAD_KEYS(keys + row * VECTORS(LENGTH) * WIDTH + AT(i));
    }
    BARRIER();
#if FIRST
    neighbours_pass(tile, job, true);
    ROLLED(level, TILE_BITS - DEPTH) merge(tile, job, DEPTH + 1 + level, true);
#else
    merge(tile, job, TILE_BITS, false);
#endif
    FOR_SHARE(i, SLOTS) if (!IS_PADDING(i)) {
      const int row = ROW_OF(i);
      if (LAST) write_result(result + row * LENGTH, UPPER ? order + row * LENGTH : order, AT(i), tile[SLOT(i)]);
      else STORE_KEYS(keys + row * VECTORS(LENGTH) * WIDTH + AT(i), tile[SLOT(i)]);
    }
  }
}
