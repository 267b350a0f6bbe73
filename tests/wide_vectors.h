/* AVX-512 and VNNI, lane by lane as Intel's manual defines them, so that a processor with AVX2 runs those forms.
   For GCC's -include, with LANES defined as 8 or 16, and VNNI as 0 or 1. */
#include <immintrin.h>
#include <stdio.h> /* These use __asm__ too. */
#include <string.h>

#if LANES == 16
#define __AVX512BW__ 1
#define __AVX512DQ__ 1
#define __AVX512VL__ 1
#define __asm__(constraints) (void)0 /* No register holds such a vector. */
#endif
#if VNNI
#define __AVX512VNNI__ 1
#define __AVXVNNI__ 1
#endif

#define EACH(type, value) __extension__({ type r_; for (int i = 0; i < (int)sizeof r_ / 4; i++) r_[i] = value; r_; })
#define MASKED(mask, value) EACH(__m512, (mask) >> i & 1 ? (value) : 0.0f)
#define BYTES(bits, a, b, n) ((__v##bits##qu)(a))[4 * i + n] * (signed char)((__v##bits##qu)(b))[4 * i + n]
#define DOT(type, bits, sum, a, b) \
  EACH(type, ((type)(sum))[i] + (unsigned)(BYTES(bits, a, b, 0) + BYTES(bits, a, b, 1) + BYTES(bits, a, b, 2) + BYTES(bits, a, b, 3)))

#undef _mm256_dpbusd_avx_epi32
#undef _mm512_maskz_extractf32x8_ps
#define _mm256_dpbusd_avx_epi32(sum, a, b) DOT(__v8su, 32, sum, a, b)
#define _mm512_dpbusd_epi32(sum, a, b) DOT(__v16su, 64, sum, a, b)
#define _mm512_set1_ps(x) EACH(__m512, x)
#define _mm512_fmadd_ps(a, b, c) EACH(__m512, __builtin_fmaf((a)[i], (b)[i], (c)[i]))
#define _mm512_maskz_max_ps(mask, a, b) MASKED(mask, (a)[i] > (b)[i] ? (a)[i] : (b)[i])
#define _mm512_maskz_min_ps(mask, a, b) MASKED(mask, (a)[i] < (b)[i] ? (a)[i] : (b)[i])
#define _mm512_maskz_sqrt_ps(mask, x) MASKED(mask, __builtin_sqrtf((x)[i]))
#define _mm512_maskz_loadu_ps(mask, from) MASKED(mask, (from)[i])
#define _mm512_maskz_broadcast_f32x8(mask, x) MASKED(mask, (x)[i % 8])
#define _mm512_maskz_extractf32x8_ps(mask, x, half) EACH(__m256, (mask) >> i & 1 ? (x)[8 * (half) + i] : 0.0f)
#define _mm512_mask_storeu_ps(to, mask, x) (void)MASKED(mask, (to)[i] = (x)[i])
