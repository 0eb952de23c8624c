// Generated STATEMENTS, for each entry of LINES lines of LENGTH. A step handles SPAN vectors. See lanes.cl.

#ifdef STAGE
FUNCTION void STAGE(STAGE_PARAMETERS) {
#else
KERNEL map_lines(PARAMETERS) {
#endif
  ALL_ALIGNED
  PROLOGUE
  FOR_EACH(step, LINES * VECTORS(LENGTH) / SPAN) UNROLLED(v, SPAN) {
    const uint start = (uint)step / (VECTORS(LENGTH) / SPAN) * LENGTH;
    const int at = ((uint)step % (VECTORS(LENGTH) / SPAN) * SPAN + v) * WIDTH;
    STATEMENTS
  }
}
