// Shows that a device can compile and run a kernel: squares[i] = i * i, for i < COUNT.

KERNEL probe(OUT(int) squares) {
  FOR_EACH(i, COUNT) squares[i] = i * i;
}
