/* A real number is an int32_t with a number of fraction bits that the export chose for it. Sums wrap and shifts are
   of unsigned values, so nothing is undefined, whatever the input. */
KSEQ_INLINE int32_t kseq_add(int32_t a, int32_t b) { return (int32_t)((uint32_t)a + (uint32_t)b); }


KSEQ_INLINE int32_t kseq_sub(int32_t a, int32_t b) { return (int32_t)((uint32_t)a - (uint32_t)b); }


KSEQ_INLINE int32_t kseq_left(int32_t x, int bits) { return (int32_t)((uint32_t)x << bits); }


KSEQ_INLINE int32_t kseq_maximum(int32_t a, int32_t b) { return a > b ? a : b; }


KSEQ_INLINE int32_t kseq_minimum(int32_t a, int32_t b) { return a < b ? a : b; }


KSEQ_INLINE int32_t kseq_abs(int32_t x) { return x < 0 ? kseq_sub(0, x) : x; }


KSEQ_INLINE int32_t kseq_clamp(int32_t x, int32_t low, int32_t high) { return x < low ? low : x > high ? high : x; }


/* Held within what so many bits can hold. */
#if KSEQ_THUMB && defined(__ARM_FEATURE_SAT) && (defined(__clang__) || __GNUC__ >= 10)
#define KSEQ_HELD(x, bits) ((int32_t)__builtin_arm_ssat(x, bits))
#else
#define KSEQ_HELD(x, bits) kseq_clamp(x, (int32_t) - ((int64_t)1 << ((bits) - 1)), (int32_t)(((int64_t)1 << ((bits) - 1)) - 1))
#endif


KSEQ_INLINE int32_t kseq_clamp64(int64_t x, int32_t low, int32_t high) {
  return x < low ? low : x > high ? high : (int32_t)x;
}


KSEQ_APART int64_t kseq_divide(int32_t a, int32_t b, int bits) {
  return b ? a * ((int64_t)1 << bits) / b : a * ((int64_t)1 << 31);
}


/* A table has 257 values of 15 fraction bits. The place has 8 bits and 15 of fraction. The result has 30. */
KSEQ_INLINE int32_t kseq_curve(const uint16_t *table, int32_t place) {
  const int32_t low = table[place >> 15], high = table[(place >> 15) + 1];
  return (low << 15) + (high - low) * (place & 0x7fff);
}


/* An odd function that has reached 1 at the end of its table. The place is x, shifted left by `bits`. */
KSEQ_INLINE int32_t kseq_odd(const uint16_t *table, int32_t x, int bits) {
  const uint32_t size = x < 0 ? 0u - (uint32_t)x : (uint32_t)x;
  const int32_t y = KSEQ_RARELY(size >= (uint32_t)1 << (23 - bits)) ? (int32_t)1 << 30 : kseq_curve(table, (int32_t)(size << bits));
  return x < 0 ? -y : y;
}


/* Of an angle in which a whole turn is 2^25. */
KSEQ_APART int32_t kseq_sine(const uint16_t *table, int64_t angle) {
  const int32_t within = (int32_t)(angle & 0x7fffff), y = kseq_curve(table, angle & 0x800000 ? 0x7fffff - within : within);
  return angle & 0x1000000 ? -y : y;
}


/* The logarithm to base 2 of the integer itself, with 23 fraction bits. Below 1 it is that of 1. */
KSEQ_APART int32_t kseq_log2(const uint16_t *table, int32_t x) {
  uint32_t top = x > 0 ? (uint32_t)x : 1u;
  int32_t whole = 31;
  for (int bits = 16; bits; bits /= 2)
    if (!(top >> (32 - bits))) top <<= bits, whole -= bits;
  return (whole << 23) + (kseq_curve(table, (int32_t)(top >> 8 & 0x7fffff)) >> 7);
}


/* 2 to the power of x, which has 23 fraction bits, as an integer of at most 2^29. */
KSEQ_APART int32_t kseq_exp2(const uint16_t *table, int64_t x) {
  if (x < 0 || x >= (int64_t)29 << 23) return x < 0 ? 0 : (int32_t)1 << 29;
  return (((int32_t)1 << 30) + kseq_curve(table, (int32_t)x & 0x7fffff)) >> (30 - ((int32_t)x >> 23));
}


typedef int32_t kseq_sum;


KSEQ_INLINE void kseq_scale(const int32_t *sums, const int32_t *scales, int32_t unit, int width, const int32_t *start, int32_t *y) {
  (void)unit;
  for (int j = 0; j < width; j++) y[j] = kseq_add(start[j], (int32_t)((int64_t)sums[j] * scales[j] >> 32));
}
/* The same for the sums in a, b, c and d, with the scales at t, the start at q, and y at y. Those move on. */
#define KSEQ_SCALE_2(a, b)                                                                                  \
  "ldrd %[u], %[v], [%[t]], #8\n ldr %[x], [%[q]], #4\n smmla %[u], %[" #a "], %[u], %[x]\n"                \
  "ldr %[x], [%[q]], #4\n smmla %[v], %[" #b "], %[v], %[x]\n strd %[u], %[v], [%[y]], #8\n"
#define KSEQ_SCALE_4 KSEQ_SCALE_2(a, b) KSEQ_SCALE_2(c, d)
#define KSEQ_SCALE_4_NEEDS : "cc"
