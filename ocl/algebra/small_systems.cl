// Gaussian elimination of COUNT small matrices (ORDER, ORDER), each on a lane of its own.
// The result is the SOLUTION for right sides (ORDER, SIDES), the CHOLESKY factor, or the pivots with the swaps' signs.

#include "algebra/lanes.cl"

#define A(i, j) work[(i) * ORDER + (j)]
#define B(i, j) work[ORDER * ORDER + (i) * SIDES + (j)]
#define RESULT_SIZE (SOLUTION ? ORDER * SIDES : CHOLESKY ? ORDER * ORDER : ORDER)

FUNCTION void load_all(WORK work, GLOBAL const float* from, int first, int length) {
  FOR_WORK(block, 0, VECTORS(length)) {
    vec tile[WIDTH];
    load_tile(tile, from, first, block * WIDTH, length);
    UNROLLED(i, WIDTH) if (block * WIDTH + i < length) work[block * WIDTH + i] = tile[i];
  }
}

#define SWAP_IF(condition, x, y) \
  { const vec upper = x, lower = y; x = condition ? lower : upper, y = condition ? upper : lower; }

FUNCTION void eliminate(WORK work) {
  FOR_WORK(k, 0, ORDER) {
    vec sign = 1.0f;
    // Lanes differ in their pivots, so each larger candidate is swapped up in turn.
    FOR_WORK(i, k + 1, ORDER) {
      const ivec is_larger = fabs(A(i, k)) > fabs(A(k, k));
      sign = is_larger ? -sign : sign;
      FOR_WORK(j, k, ORDER) SWAP_IF(is_larger, A(k, j), A(i, j))
      FOR_WORK(j, 0, SIDES) SWAP_IF(is_larger, B(k, j), B(i, j))
    }
    const vec pivot = A(k, k) == 0.0f ? (vec)(1.0f) : A(k, k);  // a zero has only zeros under it
    FOR_WORK(i, k + 1, ORDER) {
      const vec factor = A(i, k) / pivot;
      FOR_WORK(j, k + 1, ORDER) A(i, j) -= factor * A(k, j);
      FOR_WORK(j, 0, SIDES) B(i, j) -= factor * B(k, j);
    }
    if (!SOLUTION) A(k, k) *= sign;
  }
}

FUNCTION void substitute(WORK work) {
  FOR_WORK(back, 0, ORDER) FOR_WORK(j, 0, SIDES) {
    const int k = ORDER - 1 - back;
    const vec x = B(k, j) = B(k, j) / A(k, k);
    FOR_WORK(i, 0, k) B(i, j) -= A(i, k) * x;
  }
}

FUNCTION void take_the_root(WORK work) {
  FOR_WORK(k, 0, ORDER) {
    const vec root = A(k, k) = A(k, k) > 0.0f ? sqrt(A(k, k)) : (vec)(NAN);
    FOR_WORK(i, k + 1, ORDER) {
      const vec factor = A(i, k) = A(i, k) / root;
      FOR_WORK(j, k + 1, i + 1) A(i, j) -= factor * A(j, k);
      A(k, i) = 0.0f;
    }
  }
}

KERNEL small_systems(IN(float) matrices, IN(float) sides, OUT(float) result SCRATCH_ARGUMENT) {
  DECLARE_WORK;
  ALIGNED(float, matrices) ALIGNED(float, sides) ALIGNED(float, result)
  FOR_EACH(step, VECTORS(COUNT)) {
    load_all(work, matrices, step * WIDTH, ORDER * ORDER);
    if (SOLUTION) load_all(work + ORDER * ORDER, sides, step * WIDTH, RESULT_SIZE);
    if (CHOLESKY) take_the_root(work);
    else eliminate(work);
    substitute(work);
    FOR_WORK(block, 0, VECTORS(RESULT_SIZE)) {
      vec tile[WIDTH];
      UNROLLED(i, WIDTH) {
        const int at = min(block * WIDTH + i, RESULT_SIZE - 1);
        tile[i] = SOLUTION ? B(0, at) : CHOLESKY ? A(0, at) : A(at, at);
      }
      store_tile(tile, result, step * WIDTH, block * WIDTH, RESULT_SIZE);
    }
  }
}
