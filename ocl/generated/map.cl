// Generated STATEMENTS, for each entry of LINES lines of LENGTH. See lanes.cl.
// They cover STRETCH entries, most often one vector, and a step runs them SPAN times.
// Those are neighbours, which a GPU moves as one. Where it can't, they lie APART, so that work-items are neighbours.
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
#elif APART
  FOR_EACH(step, LINES * LENGTH / SPAN) UNROLLED(v, SPAN) {
    const uint entry = step + v * (LINES * LENGTH / SPAN), start = entry / LENGTH * LENGTH;
    const int at = entry % LENGTH;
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
