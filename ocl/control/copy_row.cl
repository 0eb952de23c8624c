// Copies a row of LENGTH entries out of a stack, or with INTO_THE_STACK into it, for one turn of a loop. The row begins
// at START + STRIDE × the turn. A work-item moves single entries, of the type ENTRY_TYPE.

KERNEL copy_row(IN(int) turn, IN(ENTRY_TYPE) from, OUT(ENTRY_TYPE) to) {
  const int start = START + turn[0] * STRIDE;
  FOR_EACH(index, LENGTH) to[INTO_THE_STACK ? start + index : index] = from[INTO_THE_STACK ? index : start + index];
}
