// matmul.cl's sum_tile on AMX, for 32 rows of 32 columns.
//
// AMX loads squares of 16 × 16 words whose rows lie evenly apart. Any other square is copied first, with zeros past
// the end of K: the last rows, those around padding, and those of a transposed `left`.

// Whether these 16 rows are all there, and follow each other.
FUNCTION bool are_in_a_row(GLOBAL const int* live, int top) {
  return top + 16 <= LIVE_ROWS && ROW_AT(top + 15) - ROW_AT(top) == 15;
}

// `left` points at the first of `depth` columns.
FUNCTION void copy_square(float* copy, GLOBAL const float* left, GLOBAL const int* live, int top, int depth) {
  vec* const vectors = (vec*)copy;
  if (LEFT_K_STEP == 1 && depth == 16) {
    ROLLED(i, 16) UNROLLED(v, 16 / WIDTH)
      vectors[i * (16 / WIDTH) + v] = load(left + ROW_AT(min(top + i, ROWS - 1)) * LEFT_ROW_STEP + v * WIDTH);
  } else if (LEFT_ROW_STEP == 1 && are_in_a_row(live, top)) {
    ROLLED(down, 16 / WIDTH) ROLLED(v, 16 / WIDTH) {
      GLOBAL const float* corner = left + ROW_AT(top) + down * WIDTH + (long)v * WIDTH * LEFT_K_STEP;
      vec square[WIDTH];
      UNROLLED(k, WIDTH) square[k] = v * WIDTH + k < depth ? load(corner + (long)k * LEFT_K_STEP) : (vec)(0.0f);
      transpose(square);
      UNROLLED(i, WIDTH) vectors[(down * WIDTH + i) * (16 / WIDTH) + v] = square[i];
    }
  } else {
    ROLLED(i, 16) for (int k = 0; k < 16; k++) {
      GLOBAL const float* row = left + ROW_AT(min(top + i, ROWS - 1)) * LEFT_ROW_STEP;
      copy[16 * i + k] = k < depth ? row[(long)k * LEFT_K_STEP] : 0.0f;
    }
  }
}

FUNCTION void sum_tile(GLOBAL const float* left, GLOBAL const float* panel, GLOBAL float* sums, GLOBAL const int* live,
                       GLOBAL const float* coming, int ahead, int top, int height, int first_column, int first,
                       int count, bool goes_on) {
  __attribute__((aligned(64))) float lefts[2][16 * 16], rights[16 * LANES];
  const bool in_place[2] = {LEFT_K_STEP == 1 && are_in_a_row(live, top),
                            LEFT_K_STEP == 1 && are_in_a_row(live, top + 16)};
  if (goes_on) MOVE_SUMS(AMX_LOAD, sums, sums + 16 * LANES, LANES)
  else clear_amx();
  for (int k = 0; k < count; k += 16) {
    const int depth = min(16, count - k);
    GLOBAL const float* columns = left + (long)(first + k) * LEFT_K_STEP;
    if (depth == 16) {
      load_right(panel + k * LANES)
    } else {
      for (int i = 0; i < 16 * LANES; i++) rights[i] = i < depth * LANES ? panel[k * LANES + i] : 0.0f;
      load_right(rights)
    }
    if (PACKED) for (int line = 0; line < ahead; line++) prefetch(coming + (long)k * ahead + 16 * line, 1);
    UNROLLED(part, height / 16) {
      const bool is_copied = depth < 16 || !in_place[part];
      if (is_copied) copy_square(lefts[part], columns, live, top + 16 * part, depth);
      const long words = is_copied ? (long)lefts[part] : (long)(columns + ROW_AT(top + 16 * part) * LEFT_ROW_STEP);
      const int pitch = is_copied ? 16 : LEFT_ROW_STEP;
      if (part == 0) multiply_upper(words, pitch)
      else multiply_lower(words, pitch)
    }
  }
  MOVE_SUMS(AMX_STORE, sums, sums + 16 * LANES, LANES)
}
