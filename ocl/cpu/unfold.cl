// Lays the entries under a kernel row side by side, so that few channels fill whole words. It moves bytes of any type.
//
// `source` has ROWS rows of ROW_BYTES for each sample, and `target` COLUMNS runs of PITCH bytes for each row. A run is
// the RUN bytes from column × STEP - BEFORE on, and then zeros. Outside its row it has the byte that pads the sample.
// A step makes a row.

typedef uchar Chunk __attribute__((ext_vector_type(16), aligned(1)));
#define CHUNKS CEIL_DIV(PITCH, 16)

KERNEL unfold(IN(float) source, IN(int) paddings, OUT(float) target) {
  const uchar16 places = (uchar16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  FOR_EACH(row, BATCH * ROWS) ROLLED(column, COLUMNS) {
    GLOBAL const uchar* from = (GLOBAL const uchar*)source + (long)row * ROW_BYTES;
    GLOBAL uchar* to = (GLOBAL uchar*)target + ((long)row * COLUMNS + column) * PITCH;
    const int first = column * STEP - BEFORE;
    // Whole chunks run over into the row's next runs, which are written later.
    if (first >= 0 && first + 16 * CHUNKS <= ROW_BYTES && column * PITCH + 16 * CHUNKS <= COLUMNS * PITCH) {
      UNROLLED(i, CHUNKS) {
        const uchar16 kept = as_uchar16(places < (uchar16)(clamp(RUN - 16 * i, 0, 16)));
        *(GLOBAL Chunk*)(to + 16 * i) = *(GLOBAL const Chunk*)(from + first + 16 * i) & kept;
      }
    } else {
      const uchar padding = PADDED ? paddings[row / ROWS] : 0;
      ROLLED(i, PITCH) to[i] = i >= RUN ? 0 : first + i >= 0 && first + i < ROW_BYTES ? from[first + i] : padding;
    }
  }
}
