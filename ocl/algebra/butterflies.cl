// The discrete Fourier transform of POINTS complex numbers in `work`, in place, by decimation in frequency.
// STAGES(X) lists X(radix, length) for each stage. `roots` holds exp(-2 pi i k / POINTS), as pairs.

#include "algebra/lanes.cl"

// The inverse transform is the forward one with the parts exchanged.
#define RE(point) work[2 * (point) + INVERSE]
#define IM(point) work[2 * (point) + 1 - INVERSE]

// Where frequency k lies after the last stage.
FUNCTION int place_of(unsigned int k) {
  int place = 0;
#define DIGIT(radix, length) place += k % radix * (length / radix), k /= radix;
  STAGES(DIGIT)
  return place;
}

FUNCTION void rotate_by(vec* re, vec* im, vec cosine, vec sine) {
  const vec turned = *re * cosine - *im * sine;
  *im = *re * sine + *im * cosine;
  *re = turned;
}

FUNCTION void butterfly2(vec* re, vec* im) {
  const vec real = re[0] - re[1], imaginary = im[0] - im[1];
  re[0] += re[1], im[0] += im[1];
  re[1] = real, im[1] = imaginary;
}

FUNCTION void butterfly4(vec* re, vec* im) {
  const vec even_re = re[0] + re[2], even_im = im[0] + im[2], odd_re = re[1] + re[3], odd_im = im[1] + im[3];
  const vec first_re = re[0] - re[2], first_im = im[0] - im[2], second_re = re[1] - re[3], second_im = im[1] - im[3];
  re[0] = even_re + odd_re, im[0] = even_im + odd_im;
  re[2] = even_re - odd_re, im[2] = even_im - odd_im;
  re[1] = first_re + second_im, im[1] = first_im - second_re;
  re[3] = first_re - second_im, im[3] = first_im + second_re;
}

FUNCTION void butterfly8(vec* re, vec* im) {
  const float root = 0.70710678118654752440f;
  vec even_re[4], even_im[4], odd_re[4], odd_im[4];
  UNROLLED(i, 4) {
    const vec real = re[i] - re[i + 4], imaginary = im[i] - im[i + 4];
    even_re[i] = re[i] + re[i + 4], even_im[i] = im[i] + im[i + 4];
    odd_re[i] = i == 0 ? real : i == 1 ? (real + imaginary) * root : i == 2 ? imaginary : (imaginary - real) * root;
    odd_im[i] = i == 0 ? imaginary : i == 1 ? (imaginary - real) * root : i == 2 ? -real : (real + imaginary) * -root;
  }
  butterfly4(even_re, even_im);
  butterfly4(odd_re, odd_im);
  UNROLLED(i, 4) {
    re[2 * i] = even_re[i], im[2 * i] = even_im[i];
    re[2 * i + 1] = odd_re[i], im[2 * i + 1] = odd_im[i];
  }
}

// Points j and radix - j meet conjugate roots, so their sum and difference serve two frequencies.
FUNCTION void odd_butterfly(vec* re, vec* im, GLOBAL const float* roots, int radix) {
  vec sum_re[LARGEST_RADIX], sum_im[LARGEST_RADIX], gap_re[LARGEST_RADIX], gap_im[LARGEST_RADIX];
  const vec first_re = re[0], first_im = im[0];
  UNROLLED(j, radix / 2) {
    sum_re[j] = re[j + 1] + re[radix - 1 - j], sum_im[j] = im[j + 1] + im[radix - 1 - j];
    gap_re[j] = re[j + 1] - re[radix - 1 - j], gap_im[j] = im[j + 1] - im[radix - 1 - j];
    re[0] += sum_re[j], im[0] += sum_im[j];
  }
  UNROLLED(k, radix / 2) {
    vec even_re = first_re, even_im = first_im, odd_re = 0.0f, odd_im = 0.0f;
    UNROLLED(j, radix / 2) {
      GLOBAL const float* root = roots + 2 * ((j + 1) * (k + 1) % radix * (POINTS / radix));
      even_re += sum_re[j] * root[0], even_im += sum_im[j] * root[0];
      odd_re += gap_im[j] * root[1], odd_im += gap_re[j] * root[1];
    }
    re[k + 1] = even_re - odd_re, im[k + 1] = even_im + odd_im;
    re[radix - 1 - k] = even_re + odd_re, im[radix - 1 - k] = even_im - odd_im;
  }
}

// Turns each run of `length` points into `radix` runs, whose transforms are interleaved parts of its own.
FUNCTION void split_runs(WORK work, GLOBAL const float* roots, int radix, int length) {
  const int gap = length / radix;
  FOR_WORK(run, 0, POINTS / length) FOR_WORK(j, 0, gap) {
    const int first = run * length + j;
    vec re[LARGEST_RADIX], im[LARGEST_RADIX];
    UNROLLED(i, radix) re[i] = RE(first + i * gap), im[i] = IM(first + i * gap);
    if (radix == 2) butterfly2(re, im);
    if (radix == 4) butterfly4(re, im);
    if (radix == 8) butterfly8(re, im);
    if (radix % 2) odd_butterfly(re, im, roots, radix);
    UNROLLED(i, radix) {
      GLOBAL const float* root = roots + 2 * i * j * (POINTS / length);
      if (i > 0 && gap > 1) rotate_by(re + i, im + i, (vec)(root[0]), (vec)(root[1]));
      RE(first + i * gap) = re[i], IM(first + i * gap) = im[i];
    }
  }
}

FUNCTION void transform(WORK work, GLOBAL const float* roots) {
#define STAGE(radix, length) split_runs(work, roots, radix, length);
  STAGES(STAGE)
}
