// Attention's products without tensor cores. Each work-item sums register tiles, from fours in local memory.
// The holders of a row pass its weights to each other there too.

#include "attention/gpu/tiles.cl"

#define SCORE_RUN 1
#define SUM_RUN(dim) (HELD(dim) % 4 == 0 ? 4 : HELD(dim) % 2 == 0 ? 2 : 1)
// The rows that a warp writes at once start ACROSS banks apart.
#define PASSED_PITCH (BLOCK + (ACROSS == 8 || ACROSS == 16 ? ACROSS : 4))
#define PASSED_SIZE (LANES * PASSED_PITCH)
#define AWAIT_WEIGHTS() BARRIER()
#define IN_FOURS(i, count) _Pragma("unroll 4") for (int i = 0; i < (count); i += 4)

FUNCTION int own_row(int v) { return v * (GROUP_SIZE / ACROSS) + LOCAL_ID / ACROSS; }

FUNCTION float weight_of(float shifted_score) { return exp2(shifted_score * LOG2_E); }

FUNCTION void put_four(LOCAL float* to, const float* four) {
  float4 whole;
  whole.x = four[0], whole.y = four[1], whole.z = four[2], whole.w = four[3];
  *(LOCAL float4*)to = whole;
}

// products[j] is each own row times the block's row PLACE(j).
FUNCTION void dot_rows(Lanes* products, LOCAL const float* own, LOCAL const float* block, int dim) {
  clear(products, HELD_SCORES);
  IN_FOURS(d, dim) {
    float left[TILE_VECTORS][4], right[4];
    FOR_LANES(v) COPY_RUN(left[v], own + own_row(v) * PITCH(dim) + d, LOCAL, 4);
    UNROLLED(j, HELD_SCORES) {
      COPY_RUN(right, block + PLACE(j, 1) * PITCH(dim) + d, LOCAL, 4);
      UNROLLED(e, 4) FOR_LANES(v) products[j][v] += left[v][e] * right[e];
    }
  }
}

FUNCTION void pass_weights(LOCAL float* passed, const Lanes* weights) {
  FOR_SCORES(j, v) passed[own_row(v) * PASSED_PITCH + PLACE(j, 1)] = weights[j][v];
}

// Adds the block's rows, each times its weights. Those have been passed, and a barrier has followed.
FUNCTION void add_rows(Lanes* sums, const Lanes* weights, LOCAL const float* passed, LOCAL const float* block,
                       int dim) {
  const int run = SUM_RUN(dim);
  IN_FOURS(j, BLOCK) {
    float left[TILE_VECTORS][4], right[4];
    FOR_LANES(v) COPY_RUN(left[v], passed + own_row(v) * PASSED_PITCH + j, LOCAL, 4);
    UNROLLED(e, 4) UNROLLED(part, HELD(dim) / run) {
      COPY_RUN(right, block + (j + e) * PITCH(dim) + PLACE(part * run, run), LOCAL, run);
      UNROLLED(d, run) FOR_LANES(v) sums[part * run + d][v] += left[v][e] * right[d];
    }
  }
}
