/* A kseq_real is a vector of floats, or one float. */
#if KSEQ_LANES > 1
typedef float kseq_real __attribute__((vector_size(4 * KSEQ_LANES)));
typedef uint32_t kseq_bits __attribute__((vector_size(4 * KSEQ_LANES)));
typedef int32_t kseq_whole __attribute__((vector_size(4 * KSEQ_LANES)));
#define KSEQ_LANE(x, lane) (x)[lane]
#define KSEQ_PICK(test, a, b) ((kseq_real)(((kseq_bits)(test) & (kseq_bits)(a)) | (~(kseq_bits)(test) & (kseq_bits)(b))))
KSEQ_INLINE kseq_bits kseq_bits_of(kseq_real x) { return (kseq_bits)x; }
KSEQ_INLINE kseq_real kseq_of_bits(kseq_bits x) { return (kseq_real)x; }
KSEQ_INLINE kseq_real kseq_of_whole(kseq_whole x) { return __builtin_convertvector(x, kseq_real); }
#else
typedef float kseq_real;
typedef uint32_t kseq_bits;
typedef int32_t kseq_whole;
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
  kseq_real x = kseq_all(0.0f);
  if (KSEQ_LANES == 1 || count >= KSEQ_LANES) {
    KSEQ_LIBC(memcpy)(&x, from, sizeof x);
    return x;
  }
#if KSEQ_LANES == 16
  if (count == 8) return _mm512_maskz_broadcast_f32x8(0xff, _mm256_loadu_ps(from));
  return _mm512_maskz_loadu_ps((__mmask16)((1u << count) - 1), from);
#elif KSEQ_LANES == 8
  if (count == 4) return _mm256_insertf128_ps(x, _mm_loadu_ps(from), 0);
  return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
#else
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
  if (count >= KSEQ_LANES) __builtin_memcpy(to, &x, sizeof x);
  else if (count == KSEQ_LANES / 2) __builtin_memcpy(to, &x, sizeof x / 2);
#if KSEQ_LANES == 16
  else if (count > 1) _mm512_mask_storeu_ps(to, (__mmask16)((1u << count) - 1), x);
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
  if (kseq_abs(x) > limit) return kseq_of_bits((kseq_bits_of(x) & 0x80000000u) | kseq_bits_of(limit));
  return x;
#endif
}


/* A sum with this has the nearest whole number in its low bits. */
#define KSEQ_ROUNDER 12582912.0f


/* 2 to the power of x, as two factors, for x from -127 to 128. The polynomials here are minimax fits. */
KSEQ_INLINE kseq_real kseq_power_of_2(kseq_real x, kseq_real *whole) {
  const kseq_bits rounded = kseq_bits_of(x + kseq_all(KSEQ_ROUNDER));
  const kseq_real f = x - kseq_of_whole((kseq_whole)(rounded - 0x4b400000u));
#if KSEQ_QUICK
  kseq_real y = kseq_mul_add(f, kseq_all(0.0550090218f), kseq_all(0.242211312f));
  y = kseq_mul_add(f, y, kseq_all(0.693282956f));
#else
  kseq_real y = kseq_mul_add(f, kseq_all(0.00132647387f), kseq_all(0.00967151667f));
  y = kseq_mul_add(f, y, kseq_all(0.0555073375f));
  y = kseq_mul_add(f, y, kseq_all(0.24022242f));
  y = kseq_mul_add(f, y, kseq_all(0.693146978f));
#endif
  *whole = kseq_of_bits((rounded << 23) + 0x3f800000u);
  return kseq_mul_add(f, y, kseq_all(1.0f));
}


KSEQ_INLINE kseq_real kseq_exp(kseq_real x) {
  kseq_real whole;
  x = kseq_minimum(kseq_maximum(x * kseq_all(1.44269504f), kseq_all(-127.0f)), kseq_all(128.0f));
  x = kseq_power_of_2(x, &whole);
  return x * whole;
}


KSEQ_INLINE kseq_real kseq_logistic(kseq_real x) {
  kseq_real whole;
  x = kseq_power_of_2(kseq_within(x * kseq_all(-1.44269504f), 125.0f), &whole);
  return kseq_all(1.0f) / kseq_mul_add(x, whole, kseq_all(1.0f));
}


KSEQ_INLINE kseq_real kseq_tanh(kseq_real given) {
#if KSEQ_QUICK
  const kseq_real x = kseq_within(given, 5.048f), s = x * x;
  const kseq_real p = kseq_mul_add(s, kseq_all(0.000677900977f), kseq_all(0.102735836f));
  const kseq_real q = kseq_mul_add(s, kseq_all(0.0129038508f), kseq_all(0.435847877f));
  return x * kseq_mul_add(s, p, kseq_all(1.0f)) / kseq_mul_add(s, q, kseq_all(1.0f));
#else
  const kseq_real x = kseq_within(given, 9.1f), s = x * x;
  kseq_real p = kseq_mul_add(s, kseq_all(1.34198224e-08f), kseq_all(2.06612627e-05f));
  kseq_real q = kseq_mul_add(s, kseq_all(7.80472951e-07f), kseq_all(0.000329103838f));
  p = kseq_mul_add(s, kseq_mul_add(s, p, kseq_all(0.00349899607f)), kseq_all(0.133839803f));
  q = kseq_mul_add(s, kseq_mul_add(s, q, kseq_all(0.0258902064f)), kseq_all(0.467173017f));
  return kseq_within(kseq_mul_add(x * s, p, x) / kseq_mul_add(s, q, kseq_all(1.0f)), 1.0f);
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


/* Rounds an operand to at most `levels` units, and gives the unit. NaN and infinity give themselves. */
static float kseq_round(const float *x, int depth, float levels, int16_t *q) {
  kseq_whole tops = (kseq_whole)kseq_bits_of(kseq_all(0.0f));
  kseq_real top, factor;
  for (int k = 0; k < depth; k += KSEQ_LANES) {
    const kseq_whole size = (kseq_whole)(kseq_bits_of(kseq_load(x + k, depth - k)) & 0x7fffffffu);
    tops = (kseq_whole)KSEQ_PICK(size > tops, size, tops);
  }
  top = kseq_of_bits((kseq_bits)tops);
#if KSEQ_LANES > 1
#define KSEQ_LARGER(a, b) KSEQ_PICK((kseq_whole)a > (kseq_whole)b, a, b)
  KSEQ_FOLD(KSEQ_LARGER, top);
#endif
  factor = KSEQ_PICK(top > kseq_all(1e-30f), kseq_all(levels) / top, kseq_all(0.0f));
  for (int k = 0; k < depth; k += KSEQ_LANES) {
    const kseq_bits rounded = kseq_bits_of(kseq_mul_add(kseq_load(x + k, depth - k), factor, kseq_all(KSEQ_ROUNDER)));
#if KSEQ_LANES > 1
    typedef int16_t kseq_shorts __attribute__((vector_size(2 * KSEQ_LANES)));
    const kseq_shorts narrow = __builtin_convertvector(rounded, kseq_shorts);
    __builtin_memcpy(q + k, &narrow, sizeof narrow);
#else
    q[k] = (int16_t)(uint16_t)rounded;
#endif
  }
  return KSEQ_LANE(top, 0) * (1.0f / levels);
}


typedef float kseq_sum;


KSEQ_INLINE void kseq_scale(const int32_t *sums, const float *scales, float unit, int width, const float *start, float *y) {
  for (int block = 0; block < width; block += 4 * KSEQ_LANES) {
    KSEQ_UNROLL
    for (int part = 0; part < 4; part++) {
      const int j = block + part * KSEQ_LANES;
      kseq_whole sum;
      if (j < width) {
        KSEQ_LIBC(memcpy)(&sum, sums + j, sizeof sum);
        kseq_store(y + j, kseq_mul_add(kseq_of_whole(sum), kseq_load(scales + j, width - j) * kseq_all(unit), kseq_load(start + j, width - j)), width - j);
      }
    }
  }
}
