// The steps of a sort that stay within tiles of 2^TILE_BITS vectors, for ROWS rows of LENGTH values.
//
// The FIRST launch reads the values and sorts each tile. A later one ends the merge that merge_tiles.cl began. The LAST
// writes the result, and the others write `keys`, whose rows are padded to whole vectors.
// A work-group's job is SLOTS vectors, in local memory: one tile, or several short rows.

#include "sorting/keys.cl"

#define TILE (1 << TILE_BITS)
#define TILES CEIL_DIV(VECTORS(LENGTH), TILE)
#define ROW_OF(i) (TILES > 1 ? job / TILES : job * (SLOTS / TILE) + (i) / TILE)
#define AT(i) ((job % TILES * TILE + (i) % TILE) * WIDTH)
#define IS_PADDING(i) (ROW_OF(i) >= ROWS || AT(i) >= LENGTH)

#include "sorting/tile.cl"

KERNEL sort_tiles(IN(VALUE) values, IN(int) order, OUT(KEY) keys, OUT(RESULT) result) {
  TILE_ARRAY KEYS tile[TILE_ROOM];
  FOR_TEAMS(job, CEIL_DIV(ROWS * TILES, SLOTS / TILE)) {
    FOR_SHARE(i, SLOTS) {
      const int row = ROW_OF(i);
      if (IS_PADDING(i)) tile[SLOT(i)] = (KEYS)(LARGEST_KEY);
      else if (FIRST) tile[SLOT(i)] = read_keys(values + row * LENGTH, UPPER ? order + row * LENGTH : order, AT(i));
      else tile[SLOT(i)] = LOAD_KEYS(keys + row * VECTORS(LENGTH) * WIDTH + AT(i));
    }
    BARRIER();
#if FIRST
    sort_each_tile(tile, job);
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
