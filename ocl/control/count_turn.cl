// Counts a loop's turns on the device, so that each turn is the same launches. One work-item runs it.

KERNEL count_turn(OUT(int) turn) {
  if (GLOBAL_ID == 0) turn[0] = IS_FIRST ? 0 : turn[0] + 1;
}
