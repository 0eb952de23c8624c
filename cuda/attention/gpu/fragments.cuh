// Attention's products on tensor cores. See products.cl for what each function does, and mma.cuh for the fragments.
//
// A warp has 8 × TILE_VECTORS own rows, and the four lanes of a group are their holders. One product's sums are the
// next one's left side as they lie, so no weights pass through shared memory.

#include "attention/gpu/tiles.cl"
#include "mma.cl"

#define SCORE_RUN 2
// In TF32, neighbouring columns of the block go to so many instructions in turn, and load as one.
#define SPREAD(dim) (PACK == 2 ? 1 : PADDED(dim) % 32 == 0 ? 4 : PADDED(dim) % 16 == 0 ? 2 : 1)
#define SUM_RUN(dim) (2 * SPREAD(dim))
#define PASSED_SIZE 4
#define AWAIT_WEIGHTS()
#define pass_weights(passed, weights)

#define WARP_TOP (LOCAL_ID / 32 * 8 * TILE_VECTORS)
#define FOR_SIXTEENS(m) UNROLLED(m, TILE_VECTORS / 2)

FUNCTION int own_row(int v) { return WARP_TOP + 8 * v + LANE_GROUP; }

// Weights below 2^-126 become zero, which saves three instructions of four.
FUNCTION float weight_of(float shifted_score) {
  const float power = shifted_score * LOG2_E;
  float weight;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(power));
  return weight;
}

FUNCTION void put_four(float* to, const float* four) {
  UNROLLED(i, 4 / PACK) to[i] = as_float(word_of(four[i * PACK], four[i * PACK + PACK - 1]));
}

FUNCTION void multiply_add(Lanes first, Lanes second, int m, const uint* left, uint right0, uint right1) {
  mma(first[2 * m], second[2 * m], first[2 * m + 1], second[2 * m + 1], left[0], left[1], left[2], left[3], right0,
      right1);
}

FUNCTION void dot_rows(Lanes* products, const float* own, const float* block, int dim) {
  const int lane = LOCAL_ID % 32;
  clear(products, HELD_SCORES);
  UNROLLED(step, PADDED(dim) / PACK / 8) {
    uint left[TILE_VECTORS / 2][4], right[4];
    FOR_SIXTEENS(m) load_matrices(left[m], own + (WARP_TOP + 16 * m + lane % 16) * PITCH(dim) + 8 * step + lane / 16 * 4);
    UNROLLED(n, BLOCK / 16) {
      load_matrices(right, block + (16 * n + lane / 16 * 8 + lane % 8) * PITCH(dim) + 8 * step + lane / 8 % 2 * 4);
      FOR_SIXTEENS(m) UNROLLED(h, 2)
        multiply_add(products[4 * n + 2 * h], products[4 * n + 2 * h + 1], m, left[m], right[2 * h], right[2 * h + 1]);
    }
  }
}

FUNCTION void add_rows(Lanes* sums, const Lanes* weights, const float* passed, const float* block, int dim) {
  UNROLLED(step, BLOCK / PACK / 8) {
    uint left[TILE_VECTORS / 2][4];
    FOR_SIXTEENS(m) UNROLLED(i, 4) {
      const int j = (2 * step + i / 2) * PACK, v = 2 * m + i % 2;
      left[m][i] = word_of(weights[j][v], weights[j + PACK - 1][v]);
    }
#if PACK == 2
    UNROLLED(n, PADDED(dim) / 16) {
      uint right[4];
      load_matrices_transposed(right, block + (16 * step + LOCAL_ID % 16) * PITCH(dim) + 8 * n + LOCAL_ID % 32 / 16 * 4);
      FOR_SIXTEENS(m) UNROLLED(h, 2)
        multiply_add(sums[4 * n + 2 * h], sums[4 * n + 2 * h + 1], m, left[m], right[2 * h], right[2 * h + 1]);
    }
#else
    // The order along K is free, so a lane brings the two rows whose weights it holds.
    const int spread = SPREAD(dim);
    UNROLLED(n, PADDED(dim) / 8 / spread) {
      float right[2][4];
      UNROLLED(h, 2) {
        const float* row = block + (8 * step + 2 * LANE_PLACE + h) * PITCH(dim);
        COPY_RUN(right[h], row + (8 * n + LANE_GROUP) * spread, LOCAL, spread);
      }
      FOR_SIXTEENS(m) UNROLLED(i, spread) {
        Lanes* own = sums + 2 * spread * n + i;
        multiply_add(own[0], own[spread], m, left[m], as_int(right[0][i]), as_int(right[1][i]));
      }
    }
#endif
  }
}
