/* y = start + x w. The columns of w lie in tiles, each of which is [depth][width]. A vector may read past a
   tile's last column, and what it computes there is dropped. */
#if KSEQ_LANES > 1
/* Keeps rows * ways * vectors sums in registers. The ways take turns along the depth, to hide the wait for each sum. */
KSEQ_INLINE void kseq_patch(const float *w, int depth, int width, int columns, const float *x, int x_step,
                            const float *start, int start_step, float *y, int y_step, int rows, int ways) {
  const int vectors = (columns + KSEQ_LANES - 1) / KSEQ_LANES, count = rows * vectors;
  kseq_real sums[16];
  int k = 0;
  KSEQ_UNROLL
  for (int s = 0; s < 16; s++) {
    const int j = s % vectors * KSEQ_LANES;
    sums[s] = s < count ? kseq_load(start + s / vectors * start_step + j, columns - j) : kseq_all(0.0f);
  }
  for (; k + ways <= depth; k += ways) {
    KSEQ_UNROLL
    for (int s = 0; s < 16; s++)
      if (s < count * ways)
        sums[s] = kseq_mul_add(kseq_all(x[s % count / vectors * x_step + k + s / count]),
                               kseq_load(w + (k + s / count) * width + s % vectors * KSEQ_LANES, KSEQ_LANES), sums[s]);
  }
  KSEQ_UNROLL
  for (int s = 0; s < 16; s++)
    if (s < count * (depth % ways))
      sums[s] = kseq_mul_add(kseq_all(x[k + s / count]),
                             kseq_load(w + (k + s / count) * width + s % vectors * KSEQ_LANES, KSEQ_LANES), sums[s]);
  KSEQ_UNROLL
  for (int s = 15; s > 0; s--)
    if (s >= count && s < count * KSEQ_LEAST(ways, depth)) sums[(s / count - 1) / 2 * count + s % count] += sums[s];
  KSEQ_UNROLL
  for (int s = 0; s < 16; s++) {
    const int j = s % vectors * KSEQ_LANES;
    if (s < count) kseq_store(y + s / vectors * y_step + j, sums[s], columns - j);
  }
}
KSEQ_INLINE void kseq_multiply(const float *w, int depth, int width, const float *x, const float *start, float *y) {
  const int most = 8 * KSEQ_LANES, rest = width % most;
  if (width == 1) {
    kseq_real sum = kseq_load(start, 1);
    for (int k = 0; k < depth; k += KSEQ_LANES) sum = kseq_mul_add(kseq_load(x + k, depth - k), kseq_load(w + k, depth - k), sum);
    KSEQ_FOLD(kseq_add, sum);
    *y = sum[0];
    return;
  }
  for (int j = 0; j + most <= width; j += most) kseq_patch(w + j, depth, width, most, x, 0, start + j, 0, y + j, 0, 1, 1);
  if (rest) {
    const int j = width - rest, vectors = (rest + KSEQ_LANES - 1) / KSEQ_LANES;
    const int ways = depth < 4 || vectors > 6 ? 1 : vectors > 2 ? 2 : 4;
    kseq_patch(w + j, depth, width, rest, x, 0, start + j, 0, y + j, 0, 1, ways);
  }
}
#else
#if KSEQ_THUMB && defined(__ARM_FP)
/* One instruction loads eight weights. A Cortex-M4 takes two cycles to multiply and then add, and three to fuse them. */
#define KSEQ_EIGHT(back, a, b, c, d, e, f, g, h)                                                                     \
  __asm__("vldmia %8" back ", {s0-s7}\n vmul.f32 s0, s0, %9\n vmul.f32 s1, s1, %9\n vmul.f32 s2, s2, %9\n"           \
          "vmul.f32 s3, s3, %9\n vmul.f32 s4, s4, %9\n vmul.f32 s5, s5, %9\n vmul.f32 s6, s6, %9\n"                  \
          "vmul.f32 s7, s7, %9\n vadd.f32 %0, %0, s0\n vadd.f32 %1, %1, s1\n vadd.f32 %2, %2, s2\n"                  \
          "vadd.f32 %3, %3, s3\n vadd.f32 %4, %4, s4\n vadd.f32 %5, %5, s5\n vadd.f32 %6, %6, s6\n"                  \
          "vadd.f32 %7, %7, s7"                                                                                      \
          : "+t"(a), "+t"(b), "+t"(c), "+t"(d), "+t"(e), "+t"(f), "+t"(g), "+t"(h), "+r"(row)                        \
          : "t"(value)                                                                                               \
          : "s0", "s1", "s2", "s3", "s4", "s5", "s6", "s7")
#define KSEQ_SIXTEEN                                                \
  value = *next++;                                                  \
  KSEQ_EIGHT("!", s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]);  \
  KSEQ_EIGHT("", s[8], s[9], s[10], s[11], s[12], s[13], s[14], s[15]); \
  row += 4 * (uintptr_t)(width - 8)
#endif
KSEQ_APART void kseq_multiply(const float *w, int depth, int width, const float *x, const float *start, float *y) {
  int j = 0;
#ifdef KSEQ_SIXTEEN
  for (; j + 16 <= width; j += 16) {
    const float *next = x;
    uintptr_t row = (uintptr_t)(w + j);
    float s[16], value;
    KSEQ_UNROLL
    for (int i = 0; i < 16; i++) s[i] = start[j + i];
    for (int k = depth / 4; k; k--) { KSEQ_SIXTEEN; KSEQ_SIXTEEN; KSEQ_SIXTEEN; KSEQ_SIXTEEN; }
    for (int k = depth % 4; k; k--) { KSEQ_SIXTEEN; }
    KSEQ_UNROLL
    for (int i = 0; i < 16; i++) y[j + i] = s[i];
  }
#endif
  for (; j + 4 <= width; j += 4) {
    float a = start[j], b = start[j + 1], c = start[j + 2], d = start[j + 3];
    for (int k = 0; k < depth; k++) {
      const float *row = w + k * width + j;
      a += x[k] * row[0], b += x[k] * row[1], c += x[k] * row[2], d += x[k] * row[3];
    }
    y[j] = a, y[j + 1] = b, y[j + 2] = c, y[j + 3] = d;
  }
  for (; j < width; j++) {
    float a = start[j];
    for (int k = 0; k < depth; k++) a += x[k] * w[k * width + j];
    y[j] = a;
  }
}
#endif


/* One tile, for several rows. A row gives the same bits wherever it stands among them. */
KSEQ_INLINE void kseq_multiply_rows(const float *w, int depth, int width, const float *x, int x_step,
                                    const float *start, int start_step, float *y, int y_step, int rows) {
  int r = 0;
#if KSEQ_LANES > 1
  const int most = KSEQ_LANES * (KSEQ_X86 && KSEQ_LANES < 16 ? 2 : 4), rest = width % most, last = width - rest;
  const int wide = 8 * KSEQ_LANES, left = width % wide, end = width - left;
  for (; r + 4 <= rows; r += 4) {
    const float *xs = x + r * x_step, *starts = start + r * start_step;
    for (int j = 0; j < last; j += most)
      kseq_patch(w + j, depth, width, most, xs, x_step, starts + j, start_step, y + r * y_step + j, y_step, 4, 1);
    if (rest) kseq_patch(w + last, depth, width, rest, xs, x_step, starts + last, start_step, y + r * y_step + last, y_step, 4, 1);
  }
  for (; r < rows; r++) {
    const float *xs = x + r * x_step, *starts = start + r * start_step;
    for (int j = 0; j < end; j += wide) kseq_patch(w + j, depth, width, wide, xs, 0, starts + j, 0, y + r * y_step + j, 0, 1, 1);
    if (left) kseq_patch(w + end, depth, width, left, xs, 0, starts + end, 0, y + r * y_step + end, 0, 1, 1);
  }
#else
  for (; r < rows; r++) kseq_multiply(w, depth, width, x + r * x_step, start + r * start_step, y + r * y_step);
#endif
}
