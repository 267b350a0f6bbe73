/* Sums of 8-bit weights times 16-bit operands, which are exact in every form. A tile is [depth / 4][width][4]. Each
   four weights lie in the order 0, 2, 1, 3, so that the even bytes meet one pair of operands and the odd bytes the
   next. A coarse operand stays within 8 bits. */
#if KSEQ_LANES == 16 && defined(__AVX512VNNI__)
#define KSEQ_COLUMNS 16
#define KSEQ_BYTE_DOT(sum, a, b) (kseq_sums) _mm512_dpbusd_epi32((__m512i)(sum), (__m512i)(a), (__m512i)(b))
#elif KSEQ_LANES >= 8
#define KSEQ_COLUMNS 8
#define KSEQ_PAIR_DOT(a, b) (kseq_sums) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#ifdef __AVXVNNI__
#define KSEQ_BYTE_DOT(sum, a, b) (kseq_sums) _mm256_dpbusd_avx_epi32((__m256i)(sum), (__m256i)(a), (__m256i)(b))
#endif
#elif KSEQ_LANES > 1
#define KSEQ_COLUMNS 4
#define KSEQ_PAIR_DOT(a, b) (kseq_sums) _mm_madd_epi16((__m128i)(a), (__m128i)(b))
#endif
#if KSEQ_LANES > 1
typedef uint32_t kseq_sums __attribute__((vector_size(4 * KSEQ_COLUMNS)));
typedef int16_t kseq_pairs __attribute__((vector_size(4 * KSEQ_COLUMNS)));
typedef uint16_t kseq_bytes __attribute__((vector_size(4 * KSEQ_COLUMNS)));
KSEQ_LOOSE(kseq_sums);
KSEQ_LOOSE(kseq_pairs);
KSEQ_INLINE kseq_sums kseq_word(const int16_t *q) {
  const kseq_sums zero = {0};
  uint32_t word;
  __builtin_memcpy(&word, q, 4);
  return zero + word;
}
/* Adds the products of four operands to each column's two sums. */
KSEQ_INLINE void kseq_gather(kseq_sums *low, kseq_sums *high, const int8_t *from, const int16_t *q, int is_coarse) {
  const kseq_pairs w = *(const kseq_pairs_loose *)from;
#ifdef KSEQ_BYTE_DOT
  *low = KSEQ_BYTE_DOT(*low, (kseq_bytes)w ^ 0x8080, kseq_word(q));
  if (!is_coarse) *high = KSEQ_BYTE_DOT(*high, (kseq_bytes)w ^ 0x8080, kseq_word(q + 2));
#else
  const kseq_pairs even = (kseq_pairs)((kseq_bytes)w << 8) >> 8, odd = w >> 8;
  (void)is_coarse, (void)high;
#if KSEQ_COLUMNS == 8
  if (is_coarse) {
    const __m256i signs = _mm256_sign_epi8((__m256i)w, (__m256i)kseq_word(q));
    *low += KSEQ_PAIR_DOT(_mm256_maddubs_epi16((__m256i)kseq_word(q + 2), signs), _mm256_set1_epi16(1));
    return;
  }
#endif
#if KSEQ_X86
  *low += KSEQ_PAIR_DOT(even, kseq_word(q)) + KSEQ_PAIR_DOT(odd, kseq_word(q + 2));
#else
  {
    const int16x4_t a = vget_low_s16((int16x8_t)kseq_word(q)), b = vget_low_s16((int16x8_t)kseq_word(q + 2));
    const int16x8_t e = (int16x8_t)even, o = (int16x8_t)odd;
    *low = (kseq_sums)vmlal_s16(vmlal_s16((int32x4_t)*low, vget_low_s16(e), a), vget_low_s16(o), b);
    *high = (kseq_sums)vmlal_s16(vmlal_s16((int32x4_t)*high, vget_high_s16(e), a), vget_high_s16(o), b);
  }
#endif
#endif
}
KSEQ_INLINE kseq_sums kseq_total(kseq_sums low, kseq_sums high, const int16_t *end) {
  (void)high, (void)end;
#ifdef KSEQ_BYTE_DOT
  return low + (high << 8) - (kseq_word(end) << 7);
#elif KSEQ_X86
  return low;
#else
  const int32x4x2_t halves = vuzpq_s32((int32x4_t)low, (int32x4_t)high);
  return (kseq_sums)vaddq_s32(halves.val[0], halves.val[1]);
#endif
}
KSEQ_INLINE void kseq_dots(const int8_t *w, int depth, int width, int columns, const int16_t *q, int is_coarse, int rows, int32_t *sums) {
  const int vectors = (columns + KSEQ_COLUMNS - 1) / KSEQ_COLUMNS, room = KSEQ_ROOM(depth);
  const kseq_sums zero = {0};
  kseq_sums low[16], high[16];
  KSEQ_UNROLL
  for (int s = 0; s < 16; s++) low[s] = high[s] = zero;
  for (int k = 0; k < depth; k += 4) {
#if KSEQ_X86
    /* A large matrix comes from the last cache, and the processor does not look far enough ahead by itself. */
    KSEQ_UNROLL
    for (int line = 0; line < 4; line++)
      if (line * 16 < columns) __builtin_prefetch((const void *)((uintptr_t)(w + k * width) + 2048u + 64u * (unsigned)line));
#endif
    KSEQ_UNROLL
    for (int s = 0; s < 16; s++)
      if (s < rows * vectors)
        kseq_gather(low + s, high + s, w + k * ((width + 3) / 4 * 4) + s % vectors * 4 * KSEQ_COLUMNS, q + s / vectors * room + k, is_coarse);
  }
  KSEQ_UNROLL
  for (int s = 0; s < 16; s++)
    if (s < rows * vectors)
      *(kseq_sums_loose *)(sums + s / vectors * 64 + s % vectors * KSEQ_COLUMNS) =
          kseq_total(low[s], high[s], q + s / vectors * room + room - 2);
}
/* Of `rows` rows at once, as many columns as the registers hold. */
KSEQ_INLINE void kseq_tile(const int8_t *w, int depth, int width, const int16_t *q, int is_coarse, int rows, int32_t *sums) {
#if defined(KSEQ_BYTE_DOT) && KSEQ_COLUMNS == 16
  const int most = (is_coarse ? 16 : 8) / rows * KSEQ_COLUMNS;
#elif defined(KSEQ_BYTE_DOT) || defined(__arm__)
  const int most = (is_coarse && KSEQ_X86 ? 8 : 4) / rows * KSEQ_COLUMNS;
#else
  const int most = 8 / rows * KSEQ_COLUMNS;
#endif
  const int last = width - width % most;
  for (int j = 0; j < last; j += most) kseq_dots(w + 4 * j, depth, width, most, q, is_coarse, rows, sums + j);
  if (last < width) kseq_dots(w + 4 * last, depth, width, width - last, q, is_coarse, rows, sums + last);
#if KSEQ_COLUMNS < KSEQ_LANES
  /* The sums are read in wider vectors than they were written in. */
  for (int r = 0; r < rows && (width - 1) % 16 < 8; r++) __builtin_memset(sums + r * 64 + (width - 1) / 16 * 16 + 8, 0, 32);
#endif
}
#else
#if KSEQ_THUMB && defined(__ARM_FEATURE_DSP)
#define KSEQ_COLUMN(sum, w)                                        \
  "sxtb16 %[t], %[" #w "]\n sxtb16 %[" #w "], %[" #w "], ror #8\n" \
  "smlad %[" #sum "], %[t], %[x], %[" #sum "]\n smlad %[" #sum "], %[" #w "], %[y], %[" #sum "]\n"
/* Sixteen multiply-adds in 19 instructions of four bytes. */
#define KSEQ_QUAD(advance)                                                                           \
  "ldrd %[x], %[y], [%[q]], #8\n ldrd %[u], %[v], [%[w], #8]\n" KSEQ_COLUMN(c, u) KSEQ_COLUMN(d, v)  \
  "ldrd %[u], %[v], [%[w]]" advance "\n" KSEQ_COLUMN(a, u) KSEQ_COLUMN(b, v)
#define KSEQ_QUADS(advance) KSEQ_QUAD(advance) KSEQ_QUAD(advance) KSEQ_QUAD(advance) KSEQ_QUAD(advance)
#define KSEQ_SUMS(code, ...)                                                                            \
  __asm__ volatile(code                                                                                 \
                   : [a] "+r"(a), [b] "+r"(b), [c] "+r"(c), [d] "+r"(d), [w] "+r"(row), [q] "+r"(next), \
                     [t] "=&r"(t), [x] "=&r"(x0), [y] "=&r"(x1), [u] "=&r"(u), [v] "=&r"(v)             \
                   : __VA_ARGS__)
/* A whole tile, four columns at a time. Each enters the eight turns so far in that the depth comes out even. */
#define KSEQ_WHOLE(advance)                                                                                      \
  KSEQ_SUMS("2: ldrd %[q], %[t], [%[f], #16]\n movs %[a], #0\n movs %[b], #0\n movs %[c], #0\n movs %[d], #0\n"  \
            "add pc, %[t]\n nop.n\n 1:" KSEQ_QUADS(advance) KSEQ_QUADS(advance)                                  \
            "ldrd %[t], %[x], [%[f], #24]\n cmp %[q], %[t]\n bne 1b\n"                                           \
            "ldrd %[t], %[q], [%[f]]\n ldrd %[y], %[w], [%[f], #8]\n cmp %[w], %[x]\n add %[w], %[w], #16\n"     \
            KSEQ_SCALE_4 "strd %[t], %[q], [%[f]]\n strd %[y], %[w], [%[f], #8]\n bne 2b",                       \
            [f] "r"(frame) KSEQ_SCALE_4_NEEDS, "memory")
#endif
KSEQ_APART void kseq_tile(const int8_t *w, const kseq_sum *scales, int depth, int width, const int16_t *q, kseq_sum unit,
                          const kseq_sum *start, kseq_sum *y) {
  const int stride = (width + 3) / 4 * 16;
  const int16_t *const end = q + KSEQ_ROOM(depth);
  int j = 0;
#if defined(KSEQ_SUMS) && defined(__OPTIMIZE__)
  int32_t a = 0, b = 0, c = 0, d = 0, t, x0, x1, u, v;
  uintptr_t row = (uintptr_t)w;
  const int16_t *next = q;
#ifdef KSEQ_SCALE_4
  if (width == 64 || width == 32) {
    uintptr_t frame[8] = {(uintptr_t)scales, (uintptr_t)start, (uintptr_t)y, row,
                          (uintptr_t)q, (0u - (unsigned)(end - q) / 4) % 8 * 76, (uintptr_t)end, row + (unsigned)stride - 16};
    /* With `.rept` the text would be short, but compilers count its lines to place branches and constants. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverlength-strings"
    if (width == 64) KSEQ_WHOLE(", #256");
    else KSEQ_WHOLE(", #128");
#pragma GCC diagnostic pop
    return;
  }
#endif
  for (; j < width; j += 4) {
    a = b = c = d = 0;
    for (row = (uintptr_t)(w + 4 * j), next = q; next != end; row += (unsigned)stride) KSEQ_SUMS(KSEQ_QUAD(""), : "memory");
    {
      const int32_t sums[4] = {a, b, c, d};
      kseq_scale(sums, scales + j, unit, KSEQ_LEAST(width - j, 4), start + j, y + j);
    }
  }
#endif
  for (; j < width; j++) {
    int32_t sum = 0;
    ptrdiff_t at = 4 * j;
    for (const int16_t *x = q; x != end; x += 4, at += stride)
      sum += w[at] * x[0] + w[at + 2] * x[1] + w[at + 1] * x[2] + w[at + 3] * x[3];
    kseq_scale(&sum, scales + j, unit, 1, start + j, y + j);
  }
}
#endif


/* Fills up a rounded operand, and puts it in the form that the products read. */
KSEQ_INLINE void kseq_arrange(int16_t *q, int depth, int is_coarse) {
  (void)is_coarse;
  for (int k = depth; k < KSEQ_ROOM(depth) - (KSEQ_LANES > 1 ? 16 : 0); k++) q[k] = 0;
#if KSEQ_LANES >= 8
  {
    /* Each four values become their four low bytes, and then their high bytes or their sizes. */
    const __m256i order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 2, 6, 1, 5, 3, 7, 8, 12, 10, 14, 9, 13, 11, 15));
    const __m256i low = _mm256_set1_epi16(0xff);
    __m256i sums = _mm256_setzero_si256();
#ifndef KSEQ_BYTE_DOT
    if (!is_coarse) return;
#endif
    for (int k = 0; k < depth; k += 16) {
      __m256i x = _mm256_loadu_si256((const __m256i *)(q + k)), high;
#ifdef KSEQ_BYTE_DOT
      high = _mm256_andnot_si256(low, _mm256_add_epi16(x, _mm256_set1_epi16(128)));
#else
      high = _mm256_slli_epi16(_mm256_abs_epi16(x), 8);
#endif
      sums = _mm256_add_epi32(sums, _mm256_madd_epi16(x, _mm256_set1_epi16(1)));
      x = _mm256_shuffle_epi8(_mm256_or_si256(_mm256_and_si256(x, low), high), order);
      _mm256_storeu_si256((__m256i *)(q + k), x);
    }
    /* Byte products take the weights as unsigned, 128 too large, so the operands' sum is needed. */
    sums = _mm256_add_epi32(sums, _mm256_permute2x128_si256(sums, sums, 1));
    sums = _mm256_add_epi32(sums, _mm256_shuffle_epi32(sums, 0x4e));
    sums = _mm256_add_epi32(sums, _mm256_shuffle_epi32(sums, 0xb1));
    _mm256_storeu_si256((__m256i *)(q + KSEQ_ROOM(depth) - 16), sums);
  }
#endif
}


/* y = start + q w, for one tile and several rows. */
KSEQ_INLINE void kseq_multiply8(const int8_t *w, const kseq_sum *scales, int depth, int width, const int16_t *q, const kseq_sum *units,
                    int is_coarse, const kseq_sum *start, int start_step, kseq_sum *y, int y_step, int rows) {
#if KSEQ_LANES > 1
  int32_t sums[4 * 64] KSEQ_ALIGNED;
  for (int r = 0; r + 4 <= rows; r += 4) {
    kseq_tile(w, depth, width, q + r * KSEQ_ROOM(depth), is_coarse, 4, sums);
    for (int i = r; i < r + 4; i++) kseq_scale(sums + (i - r) * 64, scales, units[i], width, start + i * start_step, y + i * y_step);
  }
  for (int r = rows & ~3; r < rows; r++) {
    kseq_tile(w, depth, width, q + r * KSEQ_ROOM(depth), is_coarse, 1, sums);
    kseq_scale(sums, scales, units[r], width, start + r * start_step, y + r * y_step);
  }
#else
  (void)is_coarse, (void)start_step, (void)y_step, (void)rows;
  kseq_tile(w, scales, depth, width, q, *units, start, y);
#endif
}
