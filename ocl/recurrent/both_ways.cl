// Both directions of a recurrent layer in one launch, on a CPU: work-items with even numbers read forward, and the
// others in reverse. So even a lone sample keeps two cores busy. See forward.cl for each direction's arguments.

#define READS_OF(way) \
  IN(float) packed##way, IN(float) projected##way, IN(float) bias##way, IN(float) memory##way, IN(int) lengths##way
#define WRITES_OF(way) OUT(float) last##way, OUT(float) output##way, OUT(float) previous##way, OUT(float) kept##way
#define OWN(name) (REVERSE ? name##1 : name##0)

FUNCTION void forward(READS_OF(0), WRITES_OF(0), GLOBAL float* scratch);

KERNEL both_ways(READS_OF(0), READS_OF(1), WRITES_OF(0), WRITES_OF(1), OUT(float) scratch) {
  forward(OWN(packed), OWN(projected), OWN(bias), OWN(memory), OWN(lengths), OWN(last), OWN(output), OWN(previous),
          OWN(kept), scratch);
}

#undef KERNEL
#define KERNEL FUNCTION void
#include "recurrent/forward.cl"
