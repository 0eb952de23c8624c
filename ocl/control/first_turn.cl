// Sets a loop's count of turns to zero, without an upload that the host would have to wait for. One work-item runs it.

KERNEL first_turn(OUT(int) turn) {
  if (GLOBAL_ID == 0) turn[0] = 0;
}
