/* A kseq_real is a vector of floats, or one float. */
#if KSEQ_LANES > 1
typedef float kseq_real __attribute__((vector_size(4 * KSEQ_LANES)));
typedef uint32_t kseq_bits __attribute__((vector_size(4 * KSEQ_LANES)));
typedef int32_t kseq_whole __attribute__((vector_size(4 * KSEQ_LANES)));
KSEQ_LOOSE(kseq_real);
KSEQ_LOOSE(kseq_whole);
#define KSEQ_LANE(x, lane) (x)[lane]
#define KSEQ_PICK(test, a, b) ((kseq_real)(((kseq_bits)(test) & (kseq_bits)(a)) | (~(kseq_bits)(test) & (kseq_bits)(b))))
KSEQ_INLINE kseq_bits kseq_bits_of(kseq_real x) { return (kseq_bits)x; }
KSEQ_INLINE kseq_real kseq_of_bits(kseq_bits x) { return (kseq_real)x; }
KSEQ_INLINE kseq_real kseq_of_whole(kseq_whole x) { return __builtin_convertvector(x, kseq_real); }
#else
typedef float kseq_real;
typedef uint32_t kseq_bits;
typedef int32_t kseq_whole;
typedef float kseq_real_loose;
typedef int32_t kseq_whole_loose;
#define KSEQ_LANE(x, lane) (x)
#define KSEQ_PICK(test, a, b) ((test) ? (a) : (b))
KSEQ_INLINE kseq_bits kseq_bits_of(kseq_real x) {
  kseq_bits y;
  KSEQ_LIBC(memcpy)(&y, &x, sizeof y);
  return y;
}
KSEQ_INLINE kseq_real kseq_of_bits(kseq_bits x) {
  kseq_real y;
  KSEQ_LIBC(memcpy)(&y, &x, sizeof y);
  return y;
}
KSEQ_INLINE kseq_real kseq_of_whole(kseq_whole x) { return (float)x; }
#endif
#if KSEQ_LANES == 16
#define KSEQ_MM(name) _mm512_##name
#elif KSEQ_LANES == 8
#define KSEQ_MM(name) _mm256_##name
#else
#define KSEQ_MM(name) _mm_##name
#endif
KSEQ_INLINE kseq_real kseq_all(float x) {
#if KSEQ_X86
  return KSEQ_MM(set1_ps)(x);
#elif KSEQ_LANES > 1
  return vdupq_n_f32(x);
#else
  return x;
#endif
}


#ifdef __GNUC__
#define KSEQ_INFINITY __builtin_inff()
#define KSEQ_NAN __builtin_nanf("")
#else
#define KSEQ_INFINITY INFINITY
#define KSEQ_NAN NAN
#endif


/* The first `count` lanes. The others are 0. */
KSEQ_INLINE kseq_real kseq_load(const float *from, int count) {
  if (KSEQ_LANES == 1 || count >= KSEQ_LANES) return *(const kseq_real_loose *)from;
#if KSEQ_LANES == 16
  if (count == 8) return _mm512_maskz_broadcast_f32x8(0xff, _mm256_loadu_ps(from));
  return _mm512_maskz_loadu_ps((__mmask16)((1u << count) - 1), from);
#elif KSEQ_LANES == 8
  if (count == 4) return _mm256_insertf128_ps(kseq_all(0.0f), _mm_loadu_ps(from), 0);
  return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
#else
  kseq_real x = kseq_all(0.0f);
  KSEQ_UNROLL
  for (int lane = 0; lane < KSEQ_LANES - 1; lane++)
    if (lane < count) KSEQ_LANE(x, lane) = from[lane];
  return x;
#endif
}


KSEQ_INLINE void kseq_store(float *to, kseq_real x, int count) {
#if KSEQ_LANES == 1
  (void)count;
  *to = x;
#else
  if (count >= KSEQ_LANES) *(kseq_real_loose *)to = x;
#if KSEQ_LANES == 16
  else if (count == 8) _mm256_storeu_ps(to, _mm512_maskz_extractf32x8_ps(0xff, x, 0));
  else if (count > 1) _mm512_mask_storeu_ps(to, (__mmask16)((1u << count) - 1), x);
#elif KSEQ_LANES == 8
  else if (count == 4) _mm_storeu_ps(to, _mm256_castps256_ps128(x));
#endif
  else {
    KSEQ_UNROLL
    for (int lane = 0; lane < KSEQ_LANES - 1; lane++)
      if (lane < count) to[lane] = x[lane];
  }
#endif
}


/* `x` in the first `count` lanes, and `rest` in the others. */
KSEQ_INLINE kseq_real kseq_only(kseq_real x, int count, float rest) {
  static const float lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  if (KSEQ_LANES == 1 || count >= KSEQ_LANES) return x;
  return KSEQ_PICK(kseq_load(lanes, KSEQ_LANES) < kseq_all((float)count), x, kseq_all(rest));
}


KSEQ_INLINE kseq_real kseq_add(kseq_real a, kseq_real b) { return a + b; }


KSEQ_INLINE kseq_real kseq_mul(kseq_real a, kseq_real b) { return a * b; }


KSEQ_INLINE kseq_real kseq_mul_add(kseq_real a, kseq_real b, kseq_real c) {
#if KSEQ_LANES == 16 || (KSEQ_LANES == 8 && defined(__FMA__))
  return KSEQ_MM(fmadd_ps)(a, b, c);
#elif KSEQ_LANES == 4 && defined(__ARM_FEATURE_FMA)
  return vfmaq_f32(c, a, b);
#elif KSEQ_LANES == 4 && !KSEQ_X86
  return vmlaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}


/* A NaN in `a` is kept. */
KSEQ_INLINE kseq_real kseq_maximum(kseq_real a, kseq_real b) {
#if KSEQ_LANES == 16
  return _mm512_maskz_max_ps(0xffff, b, a);
#elif KSEQ_X86
  return KSEQ_MM(max_ps)(b, a);
#elif KSEQ_LANES > 1
  return vmaxq_f32(a, b);
#else
  return b > a ? b : a;
#endif
}


KSEQ_INLINE kseq_real kseq_minimum(kseq_real a, kseq_real b) {
#if KSEQ_LANES == 16
  return _mm512_maskz_min_ps(0xffff, b, a);
#elif KSEQ_X86
  return KSEQ_MM(min_ps)(b, a);
#elif KSEQ_LANES > 1
  return vminq_f32(a, b);
#else
  return b < a ? b : a;
#endif
}


/* Folds the lanes into the first. */
#if KSEQ_LANES > 1
#define KSEQ_FOLD(operation, x)                                                    \
  do {                                                                             \
    KSEQ_UNROLL                                                                    \
    for (int half = KSEQ_LANES / 2; half; half /= 2) {                             \
      kseq_real other = x;                                                         \
      KSEQ_UNROLL                                                                  \
      for (int lane = 0; lane < KSEQ_LANES; lane++) other[lane] = x[lane ^ half];  \
      x = operation(x, other);                                                     \
    }                                                                              \
  } while (0)
#else
#define KSEQ_FOLD(operation, x) (void)0
#endif


KSEQ_INLINE kseq_real kseq_abs(kseq_real x) {
#if KSEQ_LANES > 1
  return kseq_of_bits(kseq_bits_of(x) & 0x7fffffffu);
#else
  return KSEQ_LIBC(fabsf)(x);
#endif
}


KSEQ_INLINE kseq_real kseq_within(kseq_real x, float limit) {
#if KSEQ_LANES > 1
  return kseq_minimum(kseq_maximum(x, kseq_all(-limit)), kseq_all(limit));
#else
  if (KSEQ_RARELY(kseq_abs(x) > limit)) return x < 0 ? -limit : limit;
  return x;
#endif
}


/* A sum with this has the nearest whole number in its low bits. */
#define KSEQ_ROUNDER 12582912.0f


/* Keeps -ffast-math from cancelling a rounding. */
#if KSEQ_X86
#define KSEQ_AS_IT_IS(x) __asm__("" : "+v"(x))
#else
#define KSEQ_AS_IT_IS(x) __asm__("" : "+t"(x))
#endif


/* 2 to the power of x is whole * over / under, for x from -127 to 128. The quotient is Pade's. */
KSEQ_INLINE kseq_real kseq_power_of_2(kseq_real x, kseq_real *over, kseq_real *under) {
  const kseq_real rounder = kseq_all(KSEQ_ROUNDER + 127);
  kseq_real rounded = x + rounder, f, even, odd;
#if KSEQ_X86 || (KSEQ_THUMB && defined(__ARM_FP))
  KSEQ_AS_IT_IS(rounded);
  f = rounded - rounder;
  KSEQ_AS_IT_IS(f);
#else
  f = kseq_of_whole((kseq_whole)(kseq_bits_of(rounded) - 0x4b40007fu));
#endif
  f = x - f;
#if KSEQ_QUICK
  even = kseq_mul_add(f, f, kseq_all(24.9764278f)), odd = kseq_all(8.65617025f);
#else
  even = kseq_mul_add(f * f, kseq_all(17.3123405f), kseq_all(360.333685f)), odd = f * f + kseq_all(124.882139f);
#endif
  *over = even + f * odd, *under = even - f * odd;
  return kseq_of_bits(kseq_bits_of(rounded) << 23);
}


KSEQ_INLINE kseq_real kseq_exp(kseq_real x) {
  kseq_real over, under;
  x = kseq_minimum(kseq_maximum(x * kseq_all(1.44269504f), kseq_all(-127.0f)), kseq_all(128.0f));
  x = kseq_power_of_2(x, &over, &under);
  return over / under * x;
}


KSEQ_INLINE kseq_real kseq_logistic(kseq_real x) {
  kseq_real over, under;
  x = kseq_power_of_2(kseq_within(x * kseq_all(-1.44269504f), 116.0f), &over, &under);
  return under / kseq_mul_add(x, over, under);
}


/* Minimax fits of a quotient. */
KSEQ_INLINE kseq_real kseq_tanh(kseq_real given) {
#if KSEQ_QUICK
  const kseq_real x = kseq_within(given, 5.048f), s = x * x;
  const kseq_real p = kseq_mul_add(s, kseq_all(0.000677900977f), kseq_all(0.102735836f));
  const kseq_real q = kseq_mul_add(s, kseq_all(0.0129038508f), kseq_all(0.435847877f));
  return x * kseq_mul_add(s, p, kseq_all(1.0f)) / kseq_mul_add(s, q, kseq_all(1.0f));
#else
#if KSEQ_LANES > 1
  const kseq_real x = kseq_within(given, 9.1f), s = x * x;
#else
  const kseq_real x = given, s = x * x;
#endif
  kseq_real p = kseq_mul_add(s, kseq_all(1.34198224e-08f), kseq_all(2.06612627e-05f));
  kseq_real q = kseq_mul_add(s, kseq_all(7.80472951e-07f), kseq_all(0.000329103838f));
  p = kseq_mul_add(s, kseq_mul_add(s, p, kseq_all(0.00349899607f)), kseq_all(0.133839803f));
  q = kseq_mul_add(s, kseq_mul_add(s, q, kseq_all(0.0258902064f)), kseq_all(0.467173017f));
  p = kseq_mul_add(x * s, p, x) / kseq_mul_add(s, q, kseq_all(1.0f));
#if KSEQ_LANES > 1
  return kseq_within(p, 1.0f);
#else
  return KSEQ_RARELY(s > 58.0f) ? kseq_within(x, 1.0f) : p; /* Up to there, no rounding takes it past 1. */
#endif
#endif
}


/* x is 2^n m, with m near 1, and log m is a short series in (m - 1) / (m + 1). */
KSEQ_INLINE kseq_real kseq_log(kseq_real x) {
  const kseq_bits above = kseq_bits_of(x) - 0x3f3504f3u;
  const kseq_real m = kseq_of_bits((above & 0x007fffffu) + 0x3f3504f3u), one = kseq_all(1.0f);
  const kseq_real r = (m - one) / (m + one), s = r * r;
  kseq_real y = kseq_mul_add(s, kseq_mul_add(s, kseq_all(2.0f / 9), kseq_all(2.0f / 7)), kseq_all(2.0f / 5));
  y = r * kseq_mul_add(s, kseq_mul_add(s, y, kseq_all(2.0f / 3)), kseq_all(2.0f));
  y = kseq_mul_add(kseq_of_whole((kseq_whole)above >> 23), kseq_all(0.693147181f), y);
  y = KSEQ_PICK(x < kseq_all(1.17549435e-38f), kseq_of_bits(kseq_bits_of(kseq_all(0.0f)) | 0xff800000u), y);
  y = KSEQ_PICK(x < kseq_all(0.0f), kseq_of_bits(kseq_bits_of(x) | 0x7fc00000u), y);
  return KSEQ_PICK(x <= kseq_all(3.40282347e+38f), y, x);
}


#define KSEQ_BY_LANE(x, value) \
  for (int lane = 0; lane < KSEQ_LANES; lane++) KSEQ_LANE(x, lane) = value; \
  return x


KSEQ_INLINE kseq_real kseq_sqrt(kseq_real x) {
#if KSEQ_LANES == 16
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif KSEQ_X86
  return KSEQ_MM(sqrt_ps)(x);
#elif KSEQ_LANES > 1 && defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  KSEQ_BY_LANE(x, KSEQ_LIBC(sqrtf)(KSEQ_LANE(x, lane)));
#endif
}


KSEQ_INLINE kseq_real kseq_rsqrt(kseq_real x) { return kseq_all(1.0f) / kseq_sqrt(x); }


KSEQ_APART kseq_real kseq_floor(kseq_real x) { KSEQ_BY_LANE(x, KSEQ_LIBC(floorf)(KSEQ_LANE(x, lane))); }


KSEQ_APART kseq_real kseq_sin(kseq_real x) { KSEQ_BY_LANE(x, KSEQ_LIBC(sinf)(KSEQ_LANE(x, lane))); }


KSEQ_APART kseq_real kseq_cos(kseq_real x) { KSEQ_BY_LANE(x, KSEQ_LIBC(cosf)(KSEQ_LANE(x, lane))); }


KSEQ_APART kseq_real kseq_erf(kseq_real x) { KSEQ_BY_LANE(x, KSEQ_LIBC(erff)(KSEQ_LANE(x, lane))); }


KSEQ_APART kseq_real kseq_pow(kseq_real x, kseq_real y) {
  KSEQ_BY_LANE(x, KSEQ_LIBC(powf)(KSEQ_LANE(x, lane), KSEQ_LANE(y, lane)));
}


KSEQ_APART kseq_real kseq_atan2(kseq_real x, kseq_real y) {
  KSEQ_BY_LANE(x, KSEQ_LIBC(atan2f)(KSEQ_LANE(x, lane), KSEQ_LANE(y, lane)));
}


/* Towards zero. What no integer holds, and NaN, is held back first. */
KSEQ_INLINE int64_t kseq_truncated(kseq_real real, float limit) {
  const float x = KSEQ_LANE(real, 0);
  const float held = x > limit ? limit : x > -limit ? x : x <= -limit ? -limit : 0.0f;
  return limit < 3e9f ? (int64_t)(int32_t)held : (int64_t)held;
}


/* A state that decays in silence ends in denormals, which can be 100 times slower. Where the processor can be told
   to take them for 0, it is, for the length of a run. Elsewhere each state is cleared of them. */
#if KSEQ_X86
#define KSEQ_NO_DENORMALS 0x8040u
#define KSEQ_GET_MODE(mode) mode = _mm_getcsr()
#define KSEQ_SET_MODE(mode) _mm_setcsr((unsigned)(mode))
#elif KSEQ_GNU && defined(__aarch64__)
#define KSEQ_NO_DENORMALS 0x1000000u
#define KSEQ_GET_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define KSEQ_SET_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory")
#elif KSEQ_GNU && defined(__arm__) && defined(__ARM_FP)
#define KSEQ_NO_DENORMALS 0x1000000u
#define KSEQ_GET_MODE(mode) __asm__ volatile("vmrs %0, fpscr" : "=r"(mode))
#define KSEQ_SET_MODE(mode) __asm__ volatile("vmsr fpscr, %0" : : "r"(mode) : "memory")
#else
#define KSEQ_NO_DENORMALS 0u
#define KSEQ_GET_MODE(mode) mode = 0
#define KSEQ_SET_MODE(mode) (void)(mode)
#endif


KSEQ_INLINE kseq_real kseq_cleared(kseq_real x) {
  return KSEQ_NO_DENORMALS ? x : KSEQ_PICK(kseq_abs(x) < kseq_all(1e-18f), kseq_all(0.0f), x);
}


/* An operand of no more units also splits into two signed bytes. */
#define KSEQ_MOST_LEVELS 32512


/* Rounds an operand to at most `levels` units, and gives the unit. Sizes are compared as integers, so that a NaN or
   an infinity reaches the unit, and through it the result. */
#if KSEQ_LANES > 1
#define KSEQ_LARGER(a, b) KSEQ_PICK((kseq_whole)a > (kseq_whole)b, a, b)
KSEQ_INLINE float kseq_round(const float *x, int depth, float levels, int16_t *q) {
  typedef int16_t kseq_shorts __attribute__((vector_size(2 * KSEQ_LANES), aligned(2), may_alias));
  kseq_real top = kseq_all(0.0f), factor;
  for (int k = 0; k < depth; k += KSEQ_LANES) {
    const kseq_real size = kseq_abs(kseq_load(x + k, depth - k));
    top = KSEQ_LARGER(size, top);
  }
  KSEQ_FOLD(KSEQ_LARGER, top);
  factor = kseq_all(levels) / kseq_maximum(top, kseq_all(1e-30f));
  for (int k = 0; k < depth; k += KSEQ_LANES) {
    const kseq_real rounded = kseq_mul_add(kseq_load(x + k, depth - k), factor, kseq_all(KSEQ_ROUNDER));
    *(kseq_shorts *)(q + k) = __builtin_convertvector(kseq_bits_of(rounded), kseq_shorts);
  }
  return top[0] * (1.0f / levels);
}
#else
#if KSEQ_THUMB && defined(__ARM_FP) && defined(__ARM_FEATURE_DSP)
#define KSEQ_TOP_1(a) "cmp %[t], %[" #a "], lsl #1\n it lo\n lsllo %[t], %[" #a "], #1\n"
#define KSEQ_TOP_2 "ldrd %[a], %[b], [%[x]], #8\n" KSEQ_TOP_1(a) KSEQ_TOP_1(b)
#define KSEQ_ROUND_2(u, v, a, b)                                                                                   \
  "vmul.f32 " #u ", " #u ", %[f]\n vmul.f32 " #v ", " #v ", %[f]\n vadd.f32 " #u ", " #u ", %[r]\n"                \
  "vadd.f32 " #v ", " #v ", %[r]\n vmov %[" #a "], %[" #b "], " #u ", " #v "\n pkhbt %[" #a "], %[" #a "], %[" #b "], lsl #16\n"
#define KSEQ_ROUND_4(s, t, u, v) KSEQ_ROUND_2(s, t, a, c) KSEQ_ROUND_2(u, v, b, c) "strd %[a], %[b], [%[q]], #8\n"
#define KSEQ_ROUND_8 "vldmia %[x]!, {s0-s7}\n" KSEQ_ROUND_4(s0, s1, s2, s3) KSEQ_ROUND_4(s4, s5, s6, s7)
#endif
KSEQ_APART float kseq_round(const float *x, int depth, float levels, int16_t *q) {
  const float *const end = x + depth, *next = x;
  uint32_t top = 0, size;
  float factor;
#ifdef KSEQ_ROUND_8
  const float *const eights = x + (depth & ~7);
  uint32_t a, b, c;
  while (next != eights)
    __asm__(KSEQ_TOP_2 KSEQ_TOP_2 KSEQ_TOP_2 KSEQ_TOP_2 : [t] "+r"(top), [x] "+r"(next), [a] "=&r"(a), [b] "=&r"(b) : : "cc", "memory");
#endif
  while (next != end) size = kseq_bits_of(*next++) << 1, top = size > top ? size : top;
  factor = levels / kseq_maximum(kseq_of_bits(top >> 1), 1e-30f);
#ifdef KSEQ_ROUND_8
  while (x != eights)
    __asm__ volatile(KSEQ_ROUND_8
                     : [x] "+r"(x), [q] "+r"(q), [a] "=&r"(a), [b] "=&r"(b), [c] "=&r"(c)
                     : [f] "t"(factor), [r] "t"(KSEQ_ROUNDER)
                     : "memory", "s0", "s1", "s2", "s3", "s4", "s5", "s6", "s7");
#endif
  while (x != end) *q++ = (int16_t)(uint16_t)kseq_bits_of(*x++ * factor + KSEQ_ROUNDER);
  return kseq_of_bits(top >> 1) / levels;
}
#endif


typedef float kseq_sum;


KSEQ_INLINE void kseq_scale(const int32_t *sums, const float *scales, float unit, int width, const float *start, float *y) {
  for (int j = 0; j < width; j += KSEQ_LANES) {
    const kseq_real scale = kseq_load(scales + j, width - j) * kseq_all(unit);
    const kseq_whole sum = *(const kseq_whole_loose *)(sums + j);
    kseq_store(y + j, kseq_mul_add(kseq_of_whole(sum), scale, kseq_load(start + j, width - j)), width - j);
  }
}
#if KSEQ_THUMB && defined(__ARM_FP)
/* The same for the sums in a, b, c and d, with the scales at t, the start at q, and y at y. Those move on. */
#define KSEQ_SCALE_4                                                                                             \
  "vmov s0, s1, %[a], %[b]\n vmov s2, s3, %[c], %[d]\n vldmia %[t]!, {s4-s7}\n vldmia %[q]!, {s8-s11}\n"         \
  "vcvt.f32.s32 s0, s0\n vcvt.f32.s32 s1, s1\n vcvt.f32.s32 s2, s2\n vcvt.f32.s32 s3, s3\n"                      \
  "vmul.f32 s4, s4, %[k]\n vmul.f32 s5, s5, %[k]\n vmul.f32 s6, s6, %[k]\n vmul.f32 s7, s7, %[k]\n"              \
  "vmul.f32 s0, s0, s4\n vmul.f32 s1, s1, s5\n vmul.f32 s2, s2, s6\n vmul.f32 s3, s3, s7\n"                      \
  "vadd.f32 s0, s0, s8\n vadd.f32 s1, s1, s9\n vadd.f32 s2, s2, s10\n vadd.f32 s3, s3, s11\n vstmia %[y]!, {s0-s3}\n"
#define KSEQ_SCALE_4_NEEDS , [k] "t"(unit) : "cc", "s0", "s1", "s2", "s3", "s4", "s5", "s6", "s7", "s8", "s9", "s10", "s11"
#endif
