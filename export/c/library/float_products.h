/* y = start + x w. The columns of w lie in tiles, each of which is [depth][width]. A vector may read past a
   tile's last column, and what it computes there is dropped. */
#if KSEQ_LANES > 1
/* Keeps rows * ways * vectors sums in registers. The ways take turns along the depth, to hide the wait for each sum. */
KSEQ_INLINE void kseq_patch(const float *w, int depth, int width, int columns, const float *x, int x_step,
                            const float *start, int start_step, float *y, int y_step, int rows, int ways) {
  const int vectors = (columns + KSEQ_LANES - 1) / KSEQ_LANES, count = rows * vectors;
  kseq_real sums[16], weights[8];
  int k = 0;
  KSEQ_UNROLL
  for (int s = 0; s < 16; s++) {
    const int j = s % vectors * KSEQ_LANES;
    sums[s] = s < count ? kseq_load(start + s / vectors * start_step + j, columns - j) : kseq_all(0.0f);
    weights[s % 8] = kseq_all(0.0f);
  }
  for (; k + ways <= depth; k += ways) {
    KSEQ_UNROLL
    for (int s = 0; s < 16; s++)
      if (s < count * ways) {
        kseq_real *const weight = weights + s % vectors;
        if (rows == 1 || s < vectors) *weight = kseq_load(w + (k + s / count) * width + s % vectors * KSEQ_LANES, KSEQ_LANES);
#if KSEQ_X86
        /* Or GCC would read it again for each row, and the reads would set the pace. */
        if (rows > 1 && s < vectors) __asm__("" : "+v"(*weight));
#endif
        sums[s] = kseq_mul_add(kseq_all(x[s % count / vectors * x_step + k + s / count]), *weight, sums[s]);
      }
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
/* Eight columns, whose sums are in the registers a to h. A Cortex-M4 takes two cycles to multiply and then add, and
   three to fuse them. */
#define KSEQ_EIGHT(back, x, a, b, c, d, e, f, g, h)                                                              \
  "vldmia %[w]" back ", {s0-s7}\n vmul.f32 s0, s0, " #x "\n vmul.f32 s1, s1, " #x "\n vmul.f32 s2, s2, " #x "\n" \
  "vmul.f32 s3, s3, " #x "\n vmul.f32 s4, s4, " #x "\n vmul.f32 s5, s5, " #x "\n vmul.f32 s6, s6, " #x "\n"      \
  "vmul.f32 s7, s7, " #x "\n vadd.f32 " #a ", " #a ", s0\n vadd.f32 " #b ", " #b ", s1\n"                        \
  "vadd.f32 " #c ", " #c ", s2\n vadd.f32 " #d ", " #d ", s3\n vadd.f32 " #e ", " #e ", s4\n"                    \
  "vadd.f32 " #f ", " #f ", s5\n vadd.f32 " #g ", " #g ", s6\n vadd.f32 " #h ", " #h ", s7\n"
#define KSEQ_LAST_EIGHT(x) KSEQ_EIGHT("", x, s24, s25, s26, s27, s28, s29, s30, s31) "add %[w], %[w], %[gap]\n"
#define KSEQ_SIXTEEN(x) KSEQ_EIGHT("!", x, s16, s17, s18, s19, s20, s21, s22, s23) KSEQ_LAST_EIGHT(x)
#define KSEQ_ONE_BY_ONE(columns) "3: vldmia %[x]!, {s8}\n" columns(s8) "4: cmp %[x], %[end]\n bne 3b\n"
#define KSEQ_COLUMNS_OF(code, skipped)                                                                           \
  __asm__ volatile(code                                                                                          \
                   : [w] "+r"(row), [x] "+r"(next)                                                               \
                   : [start] "r"(start + j), [y] "r"(y + j), [gap] "r"(4 * (width - skipped)), [end] "r"(x + depth), \
                     [fours] "r"(x + (depth & ~3))                                                               \
                   : "cc", "memory", "s0", "s1", "s2", "s3", "s4", "s5", "s6", "s7", "s8", "s9", "s10", "s11",   \
                     "s16", "s17", "s18", "s19", "s20", "s21", "s22", "s23", "s24", "s25", "s26", "s27", "s28",  \
                     "s29", "s30", "s31")
#endif
KSEQ_APART void kseq_multiply(const float *w, int depth, int width, const float *x, const float *start, float *y) {
  int j = 0;
#if defined(KSEQ_EIGHT) && defined(__OPTIMIZE__)
  for (; j + 16 <= width; j += 16) {
    const float *row = w + j, *next = x;
    KSEQ_COLUMNS_OF("vldmia %[start], {s16-s31}\n b 2f\n 1: vldmia %[x]!, {s8-s11}\n" KSEQ_SIXTEEN(s8) KSEQ_SIXTEEN(s9)
                    KSEQ_SIXTEEN(s10) KSEQ_SIXTEEN(s11) "2: cmp %[x], %[fours]\n bne 1b\n b 4f\n"
                    KSEQ_ONE_BY_ONE(KSEQ_SIXTEEN) "vstmia %[y], {s16-s31}", 8);
  }
  if (j + 8 <= width) {
    const float *row = w + j, *next = x;
    KSEQ_COLUMNS_OF("vldmia %[start], {s24-s31}\n" KSEQ_ONE_BY_ONE(KSEQ_LAST_EIGHT) "vstmia %[y], {s24-s31}", 0);
    j += 8;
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
#if KSEQ_LANES > 1
  const int most = KSEQ_LANES * (KSEQ_X86 && KSEQ_LANES < 16 ? 2 : 4), rest = width % most, last = width - rest;
  const int wide = 8 * KSEQ_LANES, left = width % wide, end = width - left;
  for (int r = 0; r + 4 <= rows; r += 4) {
    const float *xs = x + r * x_step, *starts = start + r * start_step;
    for (int j = 0; j < last; j += most)
      kseq_patch(w + j, depth, width, most, xs, x_step, starts + j, start_step, y + r * y_step + j, y_step, 4, 1);
    if (rest) kseq_patch(w + last, depth, width, rest, xs, x_step, starts + last, start_step, y + r * y_step + last, y_step, 4, 1);
  }
  for (int r = rows & ~3; r < rows; r++) {
    const float *xs = x + r * x_step, *starts = start + r * start_step;
    for (int j = 0; j < end; j += wide) kseq_patch(w + j, depth, width, wide, xs, 0, starts + j, 0, y + r * y_step + j, 0, 1, 1);
    if (left) kseq_patch(w + end, depth, width, left, xs, 0, starts + end, 0, y + r * y_step + end, 0, 1, 1);
  }
#else
  for (int r = 0; r < rows; r++) kseq_multiply(w, depth, width, x + r * x_step, start + r * start_step, y + r * y_step);
#endif
}
