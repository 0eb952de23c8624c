// The gradients of attention's keys and values, as in attention/keys.cl. A work-group has some keys; see tiles.cl.

#include "attention/gpu/rows.cl"

typedef struct {
  float k[LANES * PITCH(HEAD_DIM)], v[LANES * PITCH(VALUE_DIM)];
  float q[BLOCK * PITCH(HEAD_DIM)], dy[BLOCK * PITCH(VALUE_DIM)], notes[3 * BLOCK];
  float passed_weights[PASSED_SIZE], passed_pulls[PASSED_SIZE];
} Tiles;

#define NOTES CEIL_DIV(BLOCK, GROUP_SIZE)

// For each query of the block at `start`: its largest score, the inverse of its total, and its delta.
FUNCTION void fetch_notes(float notes[NOTES][3], const Task task, GLOBAL const float* statistics,
                          GLOBAL const float* deltas, int start, int end) {
  UNROLLED(i, NOTES) UNROLLED(line, 3) {
    const int place = i * GROUP_SIZE + LOCAL_ID;
    GLOBAL const float* from = line < 2 ? LINE(statistics, 2, line) : LINE(deltas, 1, 0);
    notes[i][line] = place < min(BLOCK, end - start) ? from[start + place] : 0.0f;
  }
}

KERNEL keys(OPERAND_PARAMETERS, IN(float) dys, IN(float) statistics, IN(float) deltas,
            OUT(float) key_gradient, OUT(float) value_gradient) {
  ALIGNED(float, key_gradient) ALIGNED(float, value_gradient)
  LOCAL_TILES(tiles);
  const Task task = TASK(task_number(GROUP_ID, CEIL_DIV(KEYS, LANES), false), KEYS);
  const int begin = CAUSAL ? task.first : 0, end = task.first < task.keys ? task.queries : 0;
  const int sample = task.sample, head = task.head;

  float own_k[SHARE(LANES, HEAD_DIM)], own_v[SHARE(LANES, VALUE_DIM)];
  float next_q[SHARE(BLOCK, HEAD_DIM)], next_dy[SHARE(BLOCK, VALUE_DIM)], next_notes[NOTES][3];
  fetch_rows(own_k, LANES, HEAD_DIM, task.k, K_STEP, task.first, task.keys);
  fetch_rows(own_v, LANES, VALUE_DIM, task.v, V_STEP, task.first, task.keys);
  fetch_rows(next_q, BLOCK, HEAD_DIM, task.q, Q_STEP, begin, end);
  fetch_rows(next_dy, BLOCK, VALUE_DIM, dys + DY_START, DY_STEP, begin, end);
  fetch_notes(next_notes, task, statistics, deltas, begin, end);
  put_rows(tiles.k, LANES, HEAD_DIM, own_k, 1.0f);
  put_rows(tiles.v, LANES, VALUE_DIM, own_v, 1.0f);

  Lanes dk[HELD(HEAD_DIM)], dv[HELD(VALUE_DIM)], weights[HELD_SCORES], pulls[HELD_SCORES], one;
  clear(dk, HELD(HEAD_DIM));
  clear(dv, HELD(VALUE_DIM));
  ROLLED(turn, CEIL_DIV(end - begin, BLOCK)) {
    const int start = begin + turn * BLOCK;
    put_rows(tiles.q, BLOCK, HEAD_DIM, next_q, SCALE);
    put_rows(tiles.dy, BLOCK, VALUE_DIM, next_dy, 1.0f);
    UNROLLED(i, NOTES) UNROLLED(line, 3) if (i * GROUP_SIZE + LOCAL_ID < BLOCK)
      tiles.notes[line * BLOCK + i * GROUP_SIZE + LOCAL_ID] = next_notes[i][line];
    fetch_rows(next_q, BLOCK, HEAD_DIM, task.q, Q_STEP, start + BLOCK, end);
    fetch_rows(next_dy, BLOCK, VALUE_DIM, dys + DY_START, DY_STEP, start + BLOCK, end);
    fetch_notes(next_notes, task, statistics, deltas, start + BLOCK, end);
    BARRIER();
    dot_rows(weights, tiles.k, tiles.q, HEAD_DIM);
    dot_rows(pulls, tiles.v, tiles.dy, VALUE_DIM);
    make_scores(weights, task, start, end, false);
    FOR_SCORES(j, v) {
      const int place = PLACE(j, SCORE_RUN);
      const float weight = weight_of(weights[j][v] - tiles.notes[place]) * tiles.notes[BLOCK + place];
      const float stays = kept(task, start + place, task.first + own_row(v));
      pulls[j][v] = weight * (pulls[j][v] * stays - tiles.notes[2 * BLOCK + place]);
      weights[j][v] = weight * stays;
    }
    pass_weights(tiles.passed_weights, weights);
    pass_weights(tiles.passed_pulls, pulls);
    AWAIT_WEIGHTS();
    add_rows(dv, weights, tiles.passed_weights, tiles.dy, VALUE_DIM);
    add_rows(dk, pulls, tiles.passed_pulls, tiles.q, HEAD_DIM);
    BARRIER();
  }
  FOR_LANES(v) one[v] = 1.0f;
  give_rows(key_gradient, KEYS, HEAD_DIM, task, dk, one, task.keys);
  give_rows(value_gradient, KEYS, VALUE_DIM, task, dv, one, task.keys);
}
