// Generated STATEMENTS, for each entry of LINES lines of LENGTH. A step handles one vector. See lanes.cl.

#ifdef STAGE
FUNCTION void STAGE(STAGE_PARAMETERS) {
#else
KERNEL map_lines(PARAMETERS) {
#endif
  PROLOGUE
  FOR_EACH(step, LINES * VECTORS(LENGTH)) {
    const uint start = (uint)step / VECTORS(LENGTH) * LENGTH;
    const int at = (uint)step % VECTORS(LENGTH) * WIDTH;
    STATEMENTS
  }
}
