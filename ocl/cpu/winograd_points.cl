// The input transform of Winograd's F(2×2, 3×3): from 4×4 pixels of one vector to its 16 points.

#include "vectors.cl"

#define TO_POINTS(a, b, c, d) {a - c, b + c, c - b, b - d}

FUNCTION void transform_input(GLOBAL float* points, int point_pitch, GLOBAL const float* pixels, int row_pitch,
                              int pixel_pitch) {
  vec rows[4][4];
  UNROLLED(y, 4) {
    GLOBAL const float* row = pixels + y * row_pitch;
    const vec a = load(row), b = load(row + pixel_pitch);
    const vec c = load(row + 2 * pixel_pitch), d = load(row + 3 * pixel_pitch);
    const vec line[4] = TO_POINTS(a, b, c, d);
    UNROLLED(x, 4) rows[y][x] = line[x];
  }
  UNROLLED(x, 4) {
    const vec line[4] = TO_POINTS(rows[0][x], rows[1][x], rows[2][x], rows[3][x]);
    UNROLLED(y, 4) store(points + (4 * y + x) * point_pitch, line[y]);
  }
}
