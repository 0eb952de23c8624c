// One step of heat flow on a plate of SIZE × SIZE cells, whose border keeps its temperature.

KERNEL heat(IN(float) before, OUT(float) after) {
  FOR_EACH(cell, SIZE * SIZE) {
    const int y = cell / SIZE, x = cell % SIZE;
    const bool border = y == 0 || x == 0 || y == SIZE - 1 || x == SIZE - 1;
    after[cell] = border ? before[cell]
                         : 0.25f * (before[cell - SIZE] + before[cell + SIZE] + before[cell - 1] + before[cell + 1]);
  }
}
