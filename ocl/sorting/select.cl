// The places of the first COUNT values that a stable sort would give, for ROWS rows of LENGTH values of 32 bits.
//
// It is for CPU shapes, and a step takes one row. The row is dealt out to KEPT groups. COUNT of their first values come
// no later than the COUNTth of those, so only the values up to that bound are collected. They are seldom more than the
// KEPT that a tile holds. If they are, the tile is sorted whenever it is full, which tightens the bound.

#include "sorting/keys.cl"

#define IS_PADDING(i) false
#include "sorting/tile.cl"

#define KEPT (SLOTS * WIDTH)
#define BLOCK 32

typedef struct {
  union { KEYS all[SLOTS]; KEY key[KEPT]; };
  int count;
} Candidates;

// The upper half of a key. The loops over it are left to the compiler, whose vectors hold twice as many as KEYS does.
FUNCTION int rank_of(VALUE value) {
  const union { VALUE value; int bits; } own = {value};
  const int magnitude = own.bits & LARGEST_BITS;
  const int of_float = magnitude > INFINITY_BITS ? LARGEST_BITS : own.bits < 0 ? -magnitude : magnitude;
  const int rank = IS_FLOAT ? of_float : IS_UNSIGNED ? own.bits ^ SIGN_BIT : own.bits;
  return DESCENDING ? ~rank : rank;
}

FUNCTION void find_first_of_each_group(GLOBAL const VALUE* row, Candidates* candidates) {
  int firsts[KEPT];
  for (int i = 0; i < KEPT; i++) firsts[i] = rank_of(row[i]);
  for (int at = KEPT; at < LENGTH; at += KEPT)
    for (int i = 0; i < min(KEPT, LENGTH - at); i++) firsts[i] = min(firsts[i], rank_of(row[at + i]));
  for (int i = 0; i < KEPT; i++) candidates->key[i] = firsts[i] * (LOWER_HALF + 1);
  candidates->count = KEPT;
}

// Adds the values up to the bound, from `at` on, until there is no more room. Gives the place to go on from.
FUNCTION int collect(GLOBAL const VALUE* row, int at, int bound, Candidates* candidates) {
  for (; at < LENGTH; at += BLOCK) {
    uint chosen = 0;
    if (at + BLOCK <= LENGTH) for (int i = 0; i < BLOCK; i++) chosen |= rank_of(row[at + i]) <= bound ? 1u << i : 0;
    else for (int i = 0; i < LENGTH - at; i++) chosen |= rank_of(row[at + i]) <= bound ? 1u << i : 0;
    for (; chosen; chosen &= chosen - 1) {
      const int place = at + popcount((chosen & -chosen) - 1);
      candidates->key[candidates->count++] = rank_of(row[place]) * (LOWER_HALF + 1) | place;
      if (candidates->count == KEPT) return place + 1;
    }
  }
  return LENGTH;
}

FUNCTION void sort_candidates(LOCAL KEYS* tile, Candidates* candidates) {
  for (int i = 0; i < SLOTS; i++)
    tile[SLOT(i)] = KEY_LANES < candidates->count - i * WIDTH ? candidates->all[i] : (KEYS)(LARGEST_KEY);
  sort_each_tile(tile, 0);
  for (int i = 0; i < SLOTS; i++) candidates->all[i] = tile[SLOT(i)];
}

KERNEL select_first(IN(VALUE) values, OUT(int) result) {
  TILE_ARRAY KEYS tile[SLOT(SLOTS)];
  Candidates candidates;
  FOR_EACH(number, ROWS) {
    GLOBAL const VALUE* row = values + number * LENGTH;
    find_first_of_each_group(row, &candidates);
    for (int at = 0;;) {
      sort_candidates(tile, &candidates);
      if (at == LENGTH) break;
      // A later value that ties with a collected one comes after it.
      const int rank = candidates.key[COUNT - 1] >> 32, bound = at > 0 && rank > SIGN_BIT ? rank - 1 : rank;
      candidates.count = at > 0 ? COUNT : 0;
      at = collect(row, at, bound, &candidates);
    }
    for (int i = 0; i < COUNT; i++) result[number * COUNT + i] = candidates.key[i] & LOWER_HALF / 2;
  }
}
