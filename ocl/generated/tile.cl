// Generated STATEMENTS, for each of the entries (outer, ROWS, MIDDLE, LENGTH), in tiles of SIDE rows by SIDE columns.
// See lanes.cl. The operands in TILES lie along the rows in memory, so a tile of each is loaded that way and turned.
//
// In CPU shapes a step is one tile, which is turned in registers. On a GPU a work-group turns one in local memory.
// The COUNT tiles go down one STRIP of tiles after another, so that reads and writes each stay within a few pages.

#define TILES_DOWN CEIL_DIV(ROWS, SIDE)
#define TILES_ACROSS CEIL_DIV(LENGTH, SIDE)
#define STRIPS CEIL_DIV(TILES_ACROSS, STRIP)
#define COLUMN(from, stride, column) (from + min(left + (column), LENGTH - 1) * stride)

#if CPU_SHAPES
#define FOR_TILES(number) FOR_EACH(number, COUNT)
#define DECLARE_TILE(vector, suffix, name, from, stride) vector name[SIDE];
#define LOAD_TILE(vector, suffix, name, from, stride)                                   \
  UNROLLED(i, SIDE) name[i] = load_row##suffix(COLUMN(from, stride, i), top, ROWS);     \
  TRANSPOSE(vector, name)
#define FROM_TILE(name) name[row]
#else
#define FOR_TILES(number) const int number = GROUP_ID;
#define FOR_CELLS(cell) for (int cell = LOCAL_ID; cell < SIDE * SIDE; cell += GROUP_SIZE)
// The spare column spreads a column over all memory banks.
#define DECLARE_TILE(vector, suffix, name, from, stride) LOCAL_ARRAY vector name[SIDE][SIDE + 1];
#define LOAD_TILE(vector, suffix, name, from, stride) FOR_CELLS(cell) name[cell / SIDE][cell % SIDE] = \
  load_row##suffix(COLUMN(from, stride, cell / SIDE), min(top + cell % SIDE, ROWS - 1), ROWS);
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
    const int plane = number / (STRIPS * TILES_DOWN * STRIP), top = number / STRIP % TILES_DOWN * SIDE;
    const int left = (number / (TILES_DOWN * STRIP) % STRIPS * STRIP + number % STRIP) * SIDE;
    const uint corner = (plane / MIDDLE * ROWS * MIDDLE + plane % MIDDLE) * LENGTH;
#if CPU_SHAPES
    if (left >= LENGTH) continue;
    TILES(LOAD_TILE)
    ROLLED(row, min(SIDE, ROWS - top)) {
      const int at = left;
#else
    TILES(LOAD_TILE)
    BARRIER();
    FOR_CELLS(cell) {
      const int row = cell / SIDE, at = left + cell % SIDE;
      if (top + row >= ROWS || at >= LENGTH) continue;
#endif
      const uint start = corner + (top + row) * MIDDLE * LENGTH;
      STATEMENTS
    }
  }
}
