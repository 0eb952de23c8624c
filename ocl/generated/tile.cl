// Generated STATEMENTS, for each of the entries (outer, ROWS, MIDDLE, LENGTH), in tiles of TALL rows by WIDE columns.
// See lanes.cl. The operands in TILES lie along the rows in memory, so a tile of each is loaded that way and turned.
//
// In CPU shapes a step is one tile, which is turned in registers. On a GPU a work-group turns one in local memory.
// In each of the PLANES, tiles go down one STRIP after another, so that reads and writes stay within a few pages.

#define TILES_DOWN CEIL_DIV(ROWS, TALL)
#define TILES_ACROSS CEIL_DIV(LENGTH, WIDE)
#define STRIPS CEIL_DIV(TILES_ACROSS, STRIP)
#define COLUMN(from, stride, column) (from + min(left + (column), LENGTH - 1) * stride)

#if CPU_SHAPES
#define FOR_TILES(number) FOR_EACH(number, PLANES * STRIPS * TILES_DOWN * STRIP)
#define DECLARE_TILE(vector, suffix, name, from, stride) vector name[WIDE];
#define LOAD_TILE(vector, suffix, name, from, stride)                                   \
  UNROLLED(i, WIDE) name[i] = load_row##suffix(COLUMN(from, stride, i), top, ROWS);     \
  TRANSPOSE(vector, name)
#define FROM_TILE(name) name[row]
#else
#define FOR_TILES(number) const int number = GROUP_ID;
#define FOR_CELLS(cell)                                                                                  \
  for (uint turn = 0, cell = LOCAL_ID; turn < CEIL_DIV(TALL * WIDE, GROUP_SIZE); turn++, cell += GROUP_SIZE) \
    if (TALL * WIDE % GROUP_SIZE == 0 || cell < TALL * WIDE)
// An odd pitch spreads a row over all memory banks.
#define DECLARE_TILE(vector, suffix, name, from, stride) LOCAL_ARRAY vector name[WIDE][TALL | 1];
#define LOAD_TILE(vector, suffix, name, from, stride) FOR_CELLS(cell) name[cell / TALL][cell % TALL] = \
  load_row##suffix(COLUMN(from, stride, (int)(cell / TALL)), min(top + (int)(cell % TALL), ROWS - 1), ROWS);
#define FROM_TILE(name) name[at - left][row]
#endif

#ifdef STAGE
FUNCTION void STAGE(STAGE_PARAMETERS) {
#else
KERNEL tile_lines(PARAMETERS) {
#endif
  TILES(DECLARE_TILE)
  ALL_ALIGNED
  PROLOGUE
  FOR_TILES(number) {
    const int plane = number / (STRIPS * TILES_DOWN * STRIP), top = number / STRIP % TILES_DOWN * TALL;
    const int left = (number / (TILES_DOWN * STRIP) % STRIPS * STRIP + number % STRIP) * WIDE;
    const uint corner = (plane / MIDDLE * ROWS * MIDDLE + plane % MIDDLE) * LENGTH;
#if CPU_SHAPES
    if (left >= LENGTH) continue;
    TILES(LOAD_TILE)
    ROLLED(row, min(TALL, ROWS - top)) {
      const int at = left;
#else
    TILES(LOAD_TILE)
    BARRIER();
    FOR_CELLS(cell) {
      const int row = cell / WIDE, at = left + cell % WIDE;
      if (top + row >= ROWS || at >= LENGTH) continue;
#endif
      const uint start = corner + (top + row) * MIDDLE * LENGTH;
      STATEMENTS
    }
  }
}
