// A work-item has a whole task, and holds its own rows transposed, a row on each lane. It multiplies in register tiles
// of TILE × TILE_VECTORS vectors.

#define LANES (TILE_VECTORS * WIDTH)
#include "attention/task.cl"
#if WIDTH > 1
#include "cpu/squares.cl"
#endif

#define PADDED(dim) (CEIL_DIV(dim, GRAIN) * GRAIN)

FUNCTION int own_first(const Task task, int v) { return task.first + v * WIDTH; }
FUNCTION ivec own_rows(const Task task, int v) { return own_first(task, v) + LANE_NUMBERS; }

// Lanes past the last of `count` rows repeat it.
FUNCTION void take_rows(Lanes* own, int dim, GLOBAL const float* rows, int step, int first, int count) {
  ROLLED(square_index, VECTORS(dim)) ROLLED(v, TILE_VECTORS) {
    const int d = square_index * WIDTH;
    vec square[WIDTH];
    UNROLLED(i, WIDTH) square[i] = load_row(rows + min(first + v * WIDTH + i, count - 1) * step, d, dim);
#if WIDTH > 1
    transpose(square);
#endif
    UNROLLED(i, WIDTH) own[d + i][v] = square[i];
  }
}

// Stores own × factor, and zeros from row `length` on.
FUNCTION void give_rows(GLOBAL float* result, int rows, int dim, const Task task, const Lanes* own,
                        const Lanes factor, int length) {
  ROLLED(square_index, VECTORS(dim)) ROLLED(v, TILE_VECTORS) {
    const int d = square_index * WIDTH, top = task.first + v * WIDTH;
    vec square[WIDTH];
    UNROLLED(i, WIDTH) square[i] = own_rows(task, v) < length ? own[d + i][v] * factor[v] : (vec)(0.0f);
#if WIDTH > 1
    transpose(square);
#endif
    UNROLLED(i, WIDTH) if (rows % LANES == 0 || top + i < rows)
      store_row(result + ((task.sample * rows + top + i) * HEADS + task.head) * dim, d, dim, square[i]);
  }
}

// products[j] is each own row times the other side's row j.
FUNCTION void dot_rows(Lanes* products, const Lanes* own, int dim, GLOBAL const float* others, int step, int count) {
  ROLLED(part, BLOCK / TILE) {
    if (part * TILE >= count) break;
    vec tile[TILE][TILE_VECTORS];
    GLOBAL const float* rows[TILE];
    UNROLLED(j, TILE) {
      rows[j] = others + min(part * TILE + j, count - 1) * step;
      FOR_LANES(v) tile[j][v] = 0.0f;
    }
    ROLLED(d, dim) UNROLLED(j, TILE) FOR_LANES(v) tile[j][v] += rows[j][d] * own[d][v];
    UNROLLED(j, TILE) FOR_LANES(v) products[part * TILE + j][v] = tile[j][v];
  }
}

// own = own × keep + the other side's rows, each times its weights.
FUNCTION void add_rows(Lanes* own, int dim, const Lanes keep, const Lanes* weights, GLOBAL const float* others,
                       int step, int count) {
  ROLLED(part, CEIL_DIV(dim, TILE)) {
    vec tile[TILE][TILE_VECTORS];
    UNROLLED(i, TILE) FOR_LANES(v) tile[i][v] = own[part * TILE + i][v] * keep[v];
    ROLLED(j, count) UNROLLED(i, TILE) {
      const float value = others[j * step + (dim % TILE ? min(part * TILE + i, dim - 1) : part * TILE + i)];
      FOR_LANES(v) tile[i][v] += value * weights[j][v];
    }
    UNROLLED(i, TILE) FOR_LANES(v) own[part * TILE + i][v] = tile[i][v];
  }
}
