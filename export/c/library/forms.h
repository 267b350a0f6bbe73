/* The compiler's own flags choose the form. Define KSEQ_PLAIN for the one that is nothing but C99. */
#if defined(__GNUC__) && !defined(KSEQ_PLAIN)
#define KSEQ_GNU 1
#else
#define KSEQ_GNU 0
#endif
#if KSEQ_GNU && defined(__SSE2__) && defined(__x86_64__)
#define KSEQ_X86 1
#else
#define KSEQ_X86 0
#endif
#if KSEQ_X86 && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#include <immintrin.h>
#define KSEQ_LANES 16
#elif KSEQ_X86 && defined(__AVX2__)
#include <immintrin.h>
#define KSEQ_LANES 8
#elif KSEQ_X86
#include <emmintrin.h>
#define KSEQ_LANES 4
#elif KSEQ_GNU && defined(__ARM_NEON) && !defined(__ARM_BIG_ENDIAN)
#include <arm_neon.h>
#define KSEQ_LANES 4
#else
#define KSEQ_LANES 1
#endif
#if KSEQ_GNU && KSEQ_LANES == 1 && defined(__thumb2__) && !defined(__ARM_BIG_ENDIAN)
#define KSEQ_THUMB 1
#else
#define KSEQ_THUMB 0
#endif
#if UINTPTR_MAX < 0xffffffff
#error "This model needs a processor of at least 32 bits."
#endif
#ifdef __GNUC__
#define KSEQ_LIBC(name) __builtin_##name
#define KSEQ_RARELY(test) __builtin_expect(test, 0)
#define KSEQ_ALIGNED __attribute__((aligned(4 * KSEQ_LANES)))
#define KSEQ_APART static __attribute__((noinline, unused))
#else
#include <math.h>
#include <string.h>
#define KSEQ_LIBC(name) name
#define KSEQ_RARELY(test) (test)
#define KSEQ_ALIGNED
#define KSEQ_APART static
#endif
#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define KSEQ_INLINE static inline __attribute__((always_inline, unused))
#elif defined(__GNUC__)
#define KSEQ_INLINE static inline __attribute__((unused))
#else
#define KSEQ_INLINE static inline
#endif
#if defined(__clang__)
#define KSEQ_UNROLL _Pragma("unroll")
#elif defined(__GNUC__) && __GNUC__ >= 8
#define KSEQ_UNROLL _Pragma("GCC unroll 16")
#else
#define KSEQ_UNROLL
#endif


/* On a small stack, the arrays of one stage must not stay there while another runs. */
#if KSEQ_LANES > 1
#define KSEQ_STAGE static
#else
#define KSEQ_STAGE KSEQ_APART
#endif


/* Reads or writes a vector at any address. GCC would split a memcpy in halves, by way of the stack. */
#define KSEQ_LOOSE(type) typedef type type##_loose __attribute__((aligned(1), may_alias))


#define KSEQ_LEAST(a, b) ((a) < (b) ? (a) : (b))


/* The rows that are rounded, and then multiplied, together. */
#define KSEQ_ROWS (KSEQ_LANES > 1 ? 16 : 1)


/* The 16-bit places that a rounded operand takes. */
#define KSEQ_ROOM(depth) (KSEQ_LANES > 1 ? ((depth) + 15) / 16 * 16 + 16 : ((depth) + 3) / 4 * 4)


KSEQ_INLINE ptrdiff_t kseq_row(int64_t id, int32_t rows) { return id < 0 ? 0 : id < rows ? (ptrdiff_t)id : rows - 1; }


/* A quotient by 0 is 0. */
KSEQ_INLINE int64_t kseq_quotient(int64_t a, int64_t b) { return b == -1 ? (int64_t)(0 - (uint64_t)a) : b ? a / b : 0; }


KSEQ_INLINE int64_t kseq_floor_quotient(int64_t a, int64_t b) {
  return kseq_quotient(a, b) - (b != 0 && b != -1 && a % b != 0 && (a < 0) != (b < 0));
}
