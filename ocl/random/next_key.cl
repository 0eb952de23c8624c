// The key of a training step's random bits, from a layer's seed and its count of steps. One work-item does it.

#include "random/bits.cl"

KERNEL next_key(IN(int) seed, IN(int) live, OUT(int) draws, OUT(int) key) {
  key[0] = mix_bits(seed[0], draws[0]);
  if (live[1]) draws[0]++;
}
