// A warp has a task of 16 rows, and multiplies on tensor cores. See lanes.cl for what each function does.
//
// A lane holds the rows LANE_GROUP and 8 further, and of every 8 columns the two that mma.cuh gives it as sums. K is
// dealt out in the same way, so one product's sums are the next one's left side as they lie. The other side's rows
// come straight from the cache. Nothing past a row's entries or a block's count is read: zeros stand in for it.

#define LANES 16
#include "attention/task.cl"
#include "mma.cl"

#define FOR_TASKS(index, rows) for (int index = GLOBAL_ID / 32; index < TASKS(rows); index = TASKS(rows))
#define HELD(count) (CEIL_DIV(count, 8 * PACK) * 2 * PACK)
#define PADDED HELD
#define PLACE(j) ((j) / 2 * 8 + 2 * LANE_PLACE + (j) % 2)
#define IS_FIRST_HOLDER (LANE_PLACE == 0)
#define FOR_DIM UNROLLED
#define FOR_BLOCK(j, count) UNROLLED(j, HELD(BLOCK)) if (PLACE(j) < (count))

FUNCTION float largest_of_holders(float x) {
  UNROLLED(i, 2) x = fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 1 << i));
  return x;
}

FUNCTION float sum_of_holders(float x) {
  UNROLLED(i, 2) x += __shfl_xor_sync(0xffffffffu, x, 1 << i);
  return x;
}

FUNCTION int own_first(const Task task, int v) { return task.first + LANE_GROUP + 8 * v; }
#define own_rows own_first

FUNCTION bool is_within(int column, int dim) { return dim % (8 * PACK) == 0 || column < dim; }

FUNCTION void take_rows(Lanes* own, int dim, const float* rows, int step, int first, int count) {
  FOR_LANES(v) UNROLLED(d, HELD(dim))
    own[d][v] = is_within(PLACE(d), dim) ? rows[min(first + LANE_GROUP + 8 * v, count - 1) * step + PLACE(d)] : 0.0f;
}

FUNCTION void give_rows(float* result, int rows, int dim, const Task task, const Lanes* own, const Lanes factor,
                        int length) {
  FOR_LANES(v) if (own_rows(task, v) < rows) UNROLLED(d, HELD(dim)) if (is_within(PLACE(d), dim))
    result[((task.sample * rows + own_rows(task, v)) * HEADS + task.head) * dim + PLACE(d)] =
        own_rows(task, v) < length ? own[d][v] * factor[v] : 0.0f;
}

// sums[0] and sums[1] += left × right, over the 2 × PACK entries of K that each lane brings.
FUNCTION void multiply_add(Lanes* sums, const Lanes* left, const float* right) {
#define LEFT_WORD(h, v) word_of(left[h * PACK][v], left[h * PACK + PACK - 1][v])
  mma(sums[0][0], sums[1][0], sums[0][1], sums[1][1], LEFT_WORD(0, 0), LEFT_WORD(0, 1), LEFT_WORD(1, 0),
      LEFT_WORD(1, 1), word_of(right[0], right[PACK - 1]), word_of(right[PACK], right[2 * PACK - 1]));
}

FUNCTION void dot_rows(Lanes* products, const Lanes* own, int dim, const float* others, int step, int count) {
  UNROLLED(j, HELD(BLOCK)) FOR_LANES(v) products[j][v] = 0.0f;
  UNROLLED(part, BLOCK / 8) UNROLLED(k, HELD(dim) / (2 * PACK)) {
    const float* row = others + min(8 * part + LANE_GROUP, count - 1) * step;
    float right[2 * PACK];
    UNROLLED(i, 2 * PACK) right[i] = is_within(PLACE(2 * PACK * k + i), dim) ? row[PLACE(2 * PACK * k + i)] : 0.0f;
    multiply_add(products + 2 * part, own + 2 * PACK * k, right);
  }
}

FUNCTION void add_rows(Lanes* own, int dim, const Lanes keep, const Lanes* weights, const float* others, int step,
                       int count) {
  UNROLLED(d, HELD(dim)) FOR_LANES(v) own[d][v] *= keep[v];
  UNROLLED(k, HELD(BLOCK) / (2 * PACK)) {
    Lanes left[2 * PACK];
    UNROLLED(i, 2 * PACK) FOR_LANES(v)
      left[i][v] = PLACE(2 * PACK * k + i) < count ? weights[2 * PACK * k + i][v] : 0.0f;
    UNROLLED(part, HELD(dim) / 2) {
      float right[2 * PACK];
      UNROLLED(i, 2 * PACK) {
        const int row = PLACE(2 * PACK * k + i), column = 8 * part + LANE_GROUP;
        right[i] = row < count && is_within(column, dim) ? others[row * step + column] : 0.0f;
      }
      multiply_add(own + 2 * part, left, right);
    }
  }
}
