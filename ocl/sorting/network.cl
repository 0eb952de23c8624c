// The steps of a bitonic sorting network, on a bundle of 2^DEPTH vectors of keys that one work-item holds in registers.
//
// Two sorted runs are merged by comparing each key with its mirror image in the other run, and then with the one at
// half the distance, and so on down to 1. Every step puts the smaller key first, so padding with the largest key never
// moves, and needs no memory.

#include "vectors.cl"

#define BUNDLE (1 << DEPTH)
#define LANE_BITS (WIDTH == 16 ? 4 : WIDTH == 8 ? 3 : WIDTH == 4 ? 2 : 0)

#if WIDTH == 1
#define KEY_LANES 0
#define swapped(keys, bits) (keys)
#else
#define KEY_LANES converted(KEYS, LANE_NUMBERS)
// Each lane gets the key of the one whose number differs in these bits.
#define swapped(keys, bits) shuffle(keys, converted(UNSIGNED_KEYS, LANE_NUMBERS ^ (bits)))
#endif
#define reversed(keys) swapped(keys, WIDTH - 1)

FUNCTION void order_pair(KEYS* first, KEYS* second) {
  const KEYS a = *first, b = *second;
  *first = a < b ? a : b;
  *second = a < b ? b : a;
}

// Orders the lanes whose numbers differ in these bits, of which `top` is the highest.
FUNCTION KEYS order_lanes(KEYS keys, int bits, int top) {
  KEYS other = swapped(keys, bits);
  order_pair(&keys, &other);
  return (KEY_LANES & top) == 0 ? keys : other;
}

// The steps at distances below 2^bits lanes.
FUNCTION KEYS merge_lanes(KEYS keys, int bits) {
  UNROLLED(step, LANE_BITS) {
    const int distance = WIDTH / 2 >> step;
    if (distance < 1 << bits) keys = order_lanes(keys, distance, distance);
  }
  return keys;
}

#if WIDTH > 1 && DEPTH == 4
// With AVX-512, one shuffle interleaves two vectors. Each time, the next step's partners end up in the same lane of both.
FUNCTION void interleave(KEYS* first, KEYS* second) {
  const UNSIGNED_KEYS lanes = converted(UNSIGNED_KEYS, LANE_NUMBERS / 2 + LANE_NUMBERS % 2 * WIDTH);
  const KEYS a = *first, b = *second;
  *first = shuffle2(a, b, lanes);
  *second = shuffle2(a, b, lanes + WIDTH / 2);
}

FUNCTION void merge_lanes_of_pair(KEYS* first, KEYS* second) {
  UNROLLED(step, LANE_BITS) {
    interleave(first, second);
    order_pair(first, second);
  }
  interleave(first, second);
}
#else
FUNCTION void merge_lanes_of_pair(KEYS* first, KEYS* second) {
  *first = merge_lanes(*first, LANE_BITS);
  *second = merge_lanes(*second, LANE_BITS);
}
#endif

FUNCTION KEYS sort_lanes(KEYS keys) {
  UNROLLED(bit, LANE_BITS) keys = merge_lanes(order_lanes(keys, (2 << bit) - 1, 1 << bit), bit);
  return keys;
}

FUNCTION void order_at_distance(KEYS* bundle, int distance) {
  UNROLLED(i, BUNDLE) if (!(i & distance)) order_pair(bundle + i, bundle + (i | distance));
}

// The first step in merging runs of so many vectors.
FUNCTION void order_mirrored(KEYS* bundle, int run) {
  UNROLLED(i, BUNDLE) if (!(i & run)) {
    KEYS image = reversed(bundle[i ^ (2 * run - 1)]);
    order_pair(bundle + i, &image);
    bundle[i ^ (2 * run - 1)] = reversed(image);
  }
}

// The steps at distances below 2^bits vectors, for a bundle of neighbours.
FUNCTION void merge_bundle(KEYS* bundle, int bits) {
  UNROLLED(step, DEPTH) if (DEPTH - step <= bits) order_at_distance(bundle, BUNDLE / 2 >> step);
  UNROLLED(i, BUNDLE / 2) merge_lanes_of_pair(bundle + 2 * i, bundle + 2 * i + 1);
}

// Makes sorted runs of 2^bits vectors.
FUNCTION void sort_bundle(KEYS* bundle, int bits) {
  UNROLLED(i, BUNDLE) bundle[i] = sort_lanes(bundle[i]);
  UNROLLED(bit, DEPTH) if (bit < bits) {
    order_mirrored(bundle, 1 << bit);
    merge_bundle(bundle, bit);
  }
}

// Where vector i of a bundle lies, if they are 2^low apart. In a merge's first pass, half come from the mirror image.
FUNCTION int spread_place(int bundle, int i, int low, bool mirrors) {
  const int below = (1 << low) - 1, offset = (mirrors && i >= BUNDLE / 2 ? ~bundle : bundle) & below;
  return ((bundle & ~below) << DEPTH) + (i << low) + offset;
}

// So many steps on such a bundle, from the widest on.
FUNCTION void order_spread(KEYS* bundle, int steps, bool mirrors) {
  if (mirrors) order_mirrored(bundle, BUNDLE / 2);
  else order_at_distance(bundle, BUNDLE / 2);
  UNROLLED(step, DEPTH) if (step > 0 && step < steps) order_at_distance(bundle, BUNDLE / 2 >> step);
}
