// Generated STATEMENTS, for each entry of LINES lines of LENGTH. See lanes.cl.
// They cover STRETCH entries, most often one vector, and a step runs them SPAN times.
// With ENTRIES in their place there is one line, whose `length` the statements are told.

#ifdef STAGE
FUNCTION void STAGE(STAGE_PARAMETERS) {
#else
KERNEL map_lines(PARAMETERS) {
#endif
  ALL_ALIGNED
  PROLOGUE
#ifdef ENTRIES
  const uint start = 0;
  FOR_EACH(step, ENTRIES / WIDTH) {
    const int at = step * WIDTH, length = at + WIDTH;  // so the compiler sees that the vector is whole
    STATEMENTS
  }
  if (GLOBAL_ID == 0 && ENTRIES % WIDTH != 0) {
    const int length = ENTRIES, at = length / WIDTH * WIDTH;
    STATEMENTS
  }
#else
  FOR_EACH(step, LINES * STEPS_PER_LINE / SPAN) UNROLLED(v, SPAN) {
    const uint start = (uint)step / (STEPS_PER_LINE / SPAN) * LENGTH;
    const int at = ((uint)step % (STEPS_PER_LINE / SPAN) * SPAN + v) * STRETCH;
    STATEMENTS
  }
#endif
}
