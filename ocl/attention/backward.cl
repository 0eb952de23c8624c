// All three gradients of attention in five products, for a CPU. See blocks.cl.
//
// A task is a head and every PARTS-th block of LANES keys. Each block meets all queries, which gives its keys' and
// values' gradients whole, and adds to the part's own gradient of the queries. `query_gradients` has each part's,
// PART_SIZE apart. The task first copies the head's queries and `dy` to its scratch memory, where their rows lie close.

#include "attention/blocks.cl"
#include "cpu/tasks.cl"

#define Q_PITCH (VECTORS(HEAD_DIM) * WIDTH)
#define DY_PITCH (VECTORS(VALUE_DIM) * WIDTH)
// A tile of the queries' gradient may reach past the last query.
#define STAGED_ROWS (CEIL_DIV(QUERIES, TILE) * TILE + TILE)

FUNCTION void copy_rows(GLOBAL float* to, GLOBAL const float* from, int step, int dim, int count) {
  ROLLED(row, count) for (int d = 0; d < dim; d += WIDTH)
    store(to + row * VECTORS(dim) * WIDTH + d, load_row(from + row * step, d, dim));
}

// Adds to `vectors` vectors of TILE rows of `dq`: the rows of `k`, each times its lane of their `pulls`.
FUNCTION void add_keys(GLOBAL float* dq, int vectors, const Lanes* pulls, GLOBAL const float* k, int keys) {
  vec tile[TILE][2];
  UNROLLED(j, TILE) UNROLLED(v, vectors) tile[j][v] = 0.0f;
  ROLLED(key, keys) UNROLLED(j, TILE) UNROLLED(v, vectors)
    tile[j][v] += ((const float*)pulls[j])[key] * load(k + key * Q_PITCH + v * WIDTH);
  UNROLLED(j, TILE) UNROLLED(v, vectors) {
    GLOBAL float* sum = dq + j * Q_PITCH + v * WIDTH;
    store(sum, load(sum) + tile[j][v]);
  }
}

KERNEL backward(OPERAND_PARAMETERS, IN(float) dys, IN(float) statistics, IN(float) results, OUT(int) counter,
                OUT(float) query_gradients, OUT(float) key_gradient, OUT(float) value_gradient, OUT(float) scratch) {
  GLOBAL float* const q = scratch + GROUP_ID * SCRATCH;
  GLOBAL float *const dq = q + STAGED_ROWS * Q_PITCH, *const dy = dq + STAGED_ROWS * Q_PITCH;
  GLOBAL float *const key_rows = dy + STAGED_ROWS * DY_PITCH, *const deltas = key_rows + LANES * Q_PITCH;
  FOR_TASKS(index, BATCH * HEADS * PARTS) {
    Task task = TASK(index, PARTS * LANES);
    const int sample = task.sample, head = task.head, part = index % PARTS;
    copy_rows(q, task.q, Q_STEP, HEAD_DIM, task.queries);
    copy_rows(dy, dys + DY_START, DY_STEP, VALUE_DIM, task.queries);
    for (int first = 0; first < task.queries; first += LANES) {
      Lanes own[PADDED(VALUE_DIM)], delta;
      take_rows(own, VALUE_DIM, dy, DY_PITCH, first, task.queries);
      find_deltas(delta, own, results + RESULT_START, first, task.queries);
      FOR_LANES(v) store(deltas + first + v * WIDTH, delta[v]);
    }
    for (int i = 0; i < STAGED_ROWS * Q_PITCH; i += WIDTH) store(dq + i, 0.0f);

    for (; task.first < KEYS; task.first += PARTS * LANES) {
      const int keys = min(LANES, task.keys - task.first), queries = keys > 0 ? task.queries : 0;
      Lanes k[PADDED(HEAD_DIM)], values[PADDED(VALUE_DIM)], dk[PADDED(HEAD_DIM)], dv[PADDED(VALUE_DIM)];
      Lanes weights[BLOCK], pulls[BLOCK], one, scale;
      FOR_LANES(v) one[v] = 1.0f, scale[v] = SCALE;
      if (queries) {
        take_rows(k, HEAD_DIM, task.k, K_STEP, task.first, task.keys);
        take_rows(values, VALUE_DIM, task.v, V_STEP, task.first, task.keys);
        copy_rows(key_rows, task.k + task.first * K_STEP, K_STEP, HEAD_DIM, keys);
      }
      clear(dk, HEAD_DIM);
      clear(dv, VALUE_DIM);
      for (int start = CAUSAL ? task.first : 0; start < queries; start += BLOCK) {
        const int count = min(BLOCK, queries - start);
        dot_rows(weights, k, HEAD_DIM, q + start * Q_PITCH, Q_PITCH, count);
        dot_rows(pulls, values, VALUE_DIM, dy + start * DY_PITCH, DY_PITCH, count);
        weigh_queries(weights, pulls, task, statistics, deltas, start, count);
        add_rows(dv, VALUE_DIM, one, weights, dy + start * DY_PITCH, DY_PITCH, count);
        add_rows(dk, HEAD_DIM, one, pulls, q + start * Q_PITCH, Q_PITCH, count);
        for (int j = 0; j < count; j += TILE) {
          GLOBAL float* rows = dq + (start + j) * Q_PITCH;
          ROLLED(pair, VECTORS(HEAD_DIM) / 2)
            add_keys(rows + 2 * pair * WIDTH, 2, pulls + j, key_rows + 2 * pair * WIDTH, keys);
          if (VECTORS(HEAD_DIM) % 2) add_keys(rows + Q_PITCH - WIDTH, 1, pulls + j, key_rows + Q_PITCH - WIDTH, keys);
        }
      }
      give_rows(key_gradient, KEYS, HEAD_DIM, task, dk, scale, task.keys);
      give_rows(value_gradient, KEYS, VALUE_DIM, task, dv, one, task.keys);
    }

    ROLLED(row, QUERIES) for (int d = 0; d < HEAD_DIM; d += WIDTH) {
      GLOBAL float* to = query_gradients + (long)part * PART_SIZE + ((sample * QUERIES + row) * HEADS + head) * HEAD_DIM;
      store_row(to, d, HEAD_DIM, row < task.queries ? load(dq + row * Q_PITCH + d) * SCALE : (vec)(0.0f));
    }
  }
}
