// Attention in GPU shapes. A work-group has a task, and keeps its own rows and one block of the other side's in local
// memory. Meanwhile the next block is on its way into registers.
//
// ACROSS neighbouring work-items, the holders, share TILE_VECTORS own rows. Each has some of those rows' scores, and
// some columns of their sums. products.cl, or fragments.cuh on tensor cores, says which, and multiplies.

#define LANES (GROUP_SIZE / ACROSS * TILE_VECTORS)
#include "attention/task.cl"
#include "attention/gpu/group.cl"

#define LOG2_E 1.4426950408889634f
#define HOLDER (LOCAL_ID % ACROSS)
#define PADDED(dim) (CEIL_DIV(dim, GRAIN) * GRAIN)
#define HELD(count) (PADDED(count) / ACROSS)
#define HELD_SCORES (BLOCK / ACROSS)
// The column of a holder's j-th entry, where the holders take `run` columns in turn.
#define PLACE(j, run) (((j) / (run) * ACROSS + HOLDER) * (run) + (j) % (run))
#define FOR_SCORES(j, v) UNROLLED(j, HELD_SCORES) FOR_LANES(v)

// A word holds PACK numbers. An odd count of fours in a row starts 8 neighbouring rows in different memory banks.
#define PITCH(dim) (PADDED(dim) / PACK | 4)
#define FOURS(dim) (PADDED(dim) / 4)

// A tile moves in fours. So many neighbouring work-items take a stretch of one row, and so many stretches make a row.
#define LEAST_MOVERS(dim) (FOURS(dim) % 16 == 0 ? 16 : FOURS(dim) > 4 ? 8 : 4)
#define MOVERS(rows, dim) (GROUP_SIZE / (rows) > LEAST_MOVERS(dim) ? GROUP_SIZE / (rows) : LEAST_MOVERS(dim))
#define STRETCHES(rows, dim) CEIL_DIV(FOURS(dim), MOVERS(rows, dim))
#define PASSES(rows, dim) CEIL_DIV((rows) * MOVERS(rows, dim), GROUP_SIZE)
// The numbers that each work-item moves.
#define SHARE(rows, dim) (4 * PASSES(rows, dim) * STRETCHES(rows, dim))

// Under a causal mask the tasks differ in length, and the longest start first.
FUNCTION int task_number(int group, int per_head, bool last_is_longest) {
  if (!CAUSAL) return group;
  const int place = group / (BATCH * HEADS);
  return group % (BATCH * HEADS) * per_head + (last_is_longest ? per_head - 1 - place : place);
}

// A run of 4 starts at an aligned address.
#define COPY_RUN(to, from, space, run)                                          \
  if ((run) == 4) {                                                             \
    const float4 whole = *(space const float4*)(from);                          \
    (to)[0] = whole.x, (to)[1] = whole.y, (to)[2] = whole.z, (to)[3] = whole.w; \
  } else                                                                        \
    UNROLLED(entry, run) (to)[entry] = (from)[entry]

// The rows from `first` on. Zeros stand in for those from `end` on, and pad each row.
FUNCTION void fetch_rows(float* share, int rows, int dim, GLOBAL const float* from, int step, int first, int end) {
  const int movers = MOVERS(rows, dim), top = LOCAL_ID / movers, left = LOCAL_ID % movers * 4;
  from += (first + top) * step + left;
  UNROLLED(pass, PASSES(rows, dim)) UNROLLED(stretch, STRETCHES(rows, dim)) {
    const int down = pass * GROUP_SIZE / movers, right = 4 * stretch * movers;
    float* four = share + 4 * (pass * STRETCHES(rows, dim) + stretch);
    UNROLLED(e, 4) four[e] = 0.0f;
    UNROLLED(e, 4 / LOAD_RUN) if (top + down < min(rows, end - first) && left + right + e < dim) {
      COPY_RUN(four + e, from + (down * step + right + e), GLOBAL, LOAD_RUN);
    }
  }
}

// Stores four numbers of a row in local memory, as the products want them.
FUNCTION void put_four(LOCAL float* to, const float* four);

FUNCTION void put_rows(LOCAL float* tile, int rows, int dim, const float* share, float factor) {
  const int movers = MOVERS(rows, dim), top = LOCAL_ID / movers, left = LOCAL_ID % movers * 4;
  tile += top * PITCH(dim) + left / PACK;
  UNROLLED(pass, PASSES(rows, dim)) UNROLLED(stretch, STRETCHES(rows, dim)) {
    const int down = pass * GROUP_SIZE / movers, right = 4 * stretch * movers;
    float four[4];
    UNROLLED(e, 4) four[e] = share[4 * (pass * STRETCHES(rows, dim) + stretch) + e] * factor;
    if ((rows * movers % GROUP_SIZE == 0 || top + down < rows) && left + right < PADDED(dim))
      put_four(tile + down * PITCH(dim) + right / PACK, four);
  }
}

FUNCTION void clear(Lanes* sums, int count) { UNROLLED(d, count) FOR_LANES(v) sums[d][v] = 0.0f; }
