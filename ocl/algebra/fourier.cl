// One pass of Stockham's Fourier transform: COUNT transforms of POINTS numbers, each on a lane of its own.
//
// The input is (any, POINTS, IN_STEP), and the output (any, POINTS, OUT_STEP). Each is an array of (real, imaginary)
// pairs if its PARTS are 2, and else an array for each part. Earlier passes have made transforms of length DONE, with
// INNER numbers between their points. `twiddles` joins those: it is (DONE / BLOCK, POINTS, 2, BLOCK).
//
// If REAL, the signal is rows of 2 * POINTS real numbers, taken as pairs, and the spectrum has POINTS + 1 frequencies.
// `twiddles` then holds exp(-pi i k / POINTS).

#include "algebra/butterflies.cl"

#define IN_POINTS (POINTS + (REAL && INVERSE))
#define OUT_POINTS (POINTS + (REAL && !INVERSE))

FUNCTION int start_of(int line, int points, int step) { return line / step * points * step + line % step; }

// Whether the lines from `first` on lie side by side.
FUNCTION bool are_adjacent(int first, int step) { return step % WIDTH == 0 || first % step + WIDTH <= step; }

// Reads all `parts` of each point, or else only that `part`.
FUNCTION void load_lines(WORK work, GLOBAL const float* from, int first, int parts, int part) {
  const int length = IN_POINTS * parts;
  if (IN_STEP == 1) {
    FOR_WORK(block, 0, VECTORS(length)) {
      vec tile[WIDTH];
      load_tile(tile, from, first, block * WIDTH, length);
      UNROLLED(i, WIDTH) {
        const int at = block * WIDTH + i;
        if (length % WIDTH == 0 || at < length) work[at * (2 / parts) + part] = tile[i];
      }
    }
    return;
  }
#if WIDTH > 1
  if (are_adjacent(first, IN_STEP)) {
    FOR_WORK(point, 0, IN_POINTS) {
      GLOBAL const float* own = from + (start_of(first, IN_POINTS, IN_STEP) + point * IN_STEP) * parts;
      const vec low = load(own), high = load(own + (parts - 1) * WIDTH);
      work[2 * point + part] = parts == 2 ? evens(low, high) : low;
      if (parts == 2) work[2 * point + 1] = odds(low, high);
    }
    return;
  }
#endif
  int starts[WIDTH];
  UNROLLED(i, WIDTH) starts[i] = start_of(min(first + i, COUNT - 1), IN_POINTS, IN_STEP);
  FOR_WORK(point, 0, IN_POINTS) UNROLLED(p, parts) {
    Floats lanes;
    UNROLLED(i, WIDTH) lanes.lane[i] = from[(starts[i] + point * IN_STEP) * parts + p];
    work[2 * point + part + p] = lanes.all;
  }
}

FUNCTION vec result(WORK work, int point, int part) {
  return work[2 * (OUT_POINTS > POINTS && point == POINTS ? POINTS : place_of(point)) + part] * SCALE;
}

FUNCTION void store_lines(WORK work, GLOBAL float* to, int first, int parts, int part) {
  const int length = OUT_POINTS * parts;
  if (OUT_STEP == 1) {
    FOR_WORK(block, 0, VECTORS(length)) {
      vec tile[WIDTH];
      UNROLLED(i, WIDTH) {
        const int point = block * (WIDTH / parts) + (WIDTH < parts ? block : i) / parts;
        tile[i] = result(work, length % WIDTH ? min(point, OUT_POINTS - 1) : point, part + (block * WIDTH + i) % parts);
      }
      store_tile(tile, to, first, block * WIDTH, length);
    }
    return;
  }
#if WIDTH > 1
  if (are_adjacent(first, OUT_STEP)) {
    FOR_WORK(point, 0, OUT_POINTS) {
      GLOBAL float* own = to + (start_of(first, OUT_POINTS, OUT_STEP) + point * OUT_STEP) * parts;
      const vec re = result(work, point, part), im = result(work, point, 1);
      vec low, high;
      low.even = re.lo, low.odd = im.lo, high.even = re.hi, high.odd = im.hi;
      store(own, parts == 2 ? low : re);
      if (parts == 2) store(own + WIDTH, high);
    }
    return;
  }
#endif
  int starts[WIDTH];
  UNROLLED(i, WIDTH) starts[i] = start_of(min(first + i, COUNT - 1), OUT_POINTS, OUT_STEP);
  FOR_WORK(point, 0, OUT_POINTS) UNROLLED(p, parts) {
    Floats lanes;
    lanes.all = result(work, point, part + p);
    UNROLLED(i, WIDTH) if (first + i < COUNT) to[(starts[i] + point * OUT_STEP) * parts + p] = lanes.lane[i];
  }
}

FUNCTION void join_earlier_passes(WORK work, GLOBAL const float* twiddles, int first) {
  int starts[WIDTH];
  UNROLLED(i, WIDTH) starts[i] = start_of((first + i) / INNER % DONE, 2 * POINTS, BLOCK);
  FOR_WORK(point, 1, POINTS) {
    Floats root[2];
    UNROLLED(p, 2) {
      GLOBAL const float* own = twiddles + (2 * point + p) * BLOCK;
      if (INNER == 1 && BLOCK % WIDTH == 0) root[p].all = load(own + starts[0]);
      else UNROLLED(i, WIDTH) root[p].lane[i] = own[starts[INNER % WIDTH ? i : 0]];
    }
    vec re = RE(point), im = IM(point);
    rotate_by(&re, &im, root[0].all, root[1].all);
    RE(point) = re, IM(point) = im;
  }
}

// Between the transform of a real signal's pairs and twice that of the signal, in either direction.
FUNCTION void untangle(WORK work, GLOBAL const float* twiddles) {
  const vec first = work[0], last = work[INVERSE ? 2 * POINTS : 1];
  if (INVERSE) {
    work[0] = first + last, work[1] = first - last;
  } else {
    work[0] = 2.0f * (first + last), work[2 * POINTS] = 2.0f * (first - last);
    work[1] = work[2 * POINTS + 1] = 0.0f;
  }
  FOR_WORK(k, 1, POINTS / 2 + 1) {
    const int low = 2 * (INVERSE ? k : place_of(k)), high = 2 * (INVERSE ? POINTS - k : place_of(POINTS - k));
    const float sign = INVERSE ? -1.0f : 1.0f;
    const vec even_re = work[low] + work[high], even_im = work[low + 1] - work[high + 1];
    vec odd_re = work[low + 1] + work[high + 1], odd_im = work[high] - work[low];
    rotate_by(&odd_re, &odd_im, (vec)(sign * twiddles[2 * k]), (vec)(twiddles[2 * k + 1]));
    work[low] = even_re + odd_re, work[low + 1] = even_im + odd_im;
    work[high] = even_re - odd_re, work[high + 1] = odd_im - even_im;
  }
}

KERNEL fourier(IN(float) input, IN(float) imaginary_input, IN(float) roots, IN(float) twiddles, OUT(float) output,
               OUT(float) imaginary_output SCRATCH_ARGUMENT) {
  DECLARE_WORK;
  ALIGNED(float, input) ALIGNED(float, imaginary_input) ALIGNED(float, output) ALIGNED(float, imaginary_output)
  FOR_EACH(step, VECTORS(COUNT)) {
    const int first = step * WIDTH;
    load_lines(work, input, first, IN_PARTS, 0);
    if (HAS_IMAGINARY_INPUT) load_lines(work, imaginary_input, first, 1, 1);
    else if (IN_PARTS == 1) FOR_WORK(point, 0, IN_POINTS) work[2 * point + 1] = 0.0f;
    if (DONE > 1) join_earlier_passes(work, twiddles, first);
    if (REAL && INVERSE) untangle(work, twiddles);
    transform(work, roots);
    if (REAL && !INVERSE) untangle(work, twiddles);
    if (HAS_OUTPUT) store_lines(work, output, first, OUT_PARTS, 0);
    if (HAS_IMAGINARY_OUTPUT) store_lines(work, imaginary_output, first, 1, 1);
  }
}
