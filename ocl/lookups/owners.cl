// For each of CELLS, the last of COUNT offsets that names it, or -1. An integer maximum finds that in whatever order
// the work-items run.

KERNEL disown(OUT(int) owners) {
  FOR_EACH(cell, CELLS) owners[cell] = -1;
}

KERNEL claim(IN(int) offsets, OUT(int) owners) {
  FOR_EACH(i, COUNT) if (offsets[i] >= 0 && offsets[i] < CELLS) atomic_max(owners + offsets[i], i);
}
