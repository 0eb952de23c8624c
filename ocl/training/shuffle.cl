// A shuffle with no table: the twin of units/loading/shuffle.py, which explains it.

#include "random/bits.cl"

FUNCTION int shuffled(int position, int count, uint key, int half_bits) {
  const uint mask = (1u << half_bits) - 1;
  uint index = position;
  do {
    uint left = index >> half_bits, right = index & mask;
    for (uint turn = 0; turn < SHUFFLE_ROUNDS; turn++) {
      const uint mixed = left ^ (scramble(right ^ scramble(key + turn)) & mask);
      left = right;
      right = mixed;
    }
    index = left << half_bits | right;
  } while (index >= (uint)count);
  return index;
}
