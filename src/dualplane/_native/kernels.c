/* The loops over memory: a copy whose stores can bypass the cache, and each op of a reduction in one pass. */
#include "kernels.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

#define SHORT 4096 /* below this, the fence costs more than bypassing saves */
#define AHEAD 1536 /* the processor's own prefetching stops at each page's end */

/* An ordinary store first fetches the line that it overwrites. libc avoids that only within one very large call, and
 * never for the pieces that a large transfer is cut into. */
static void copy_past_cache(char *target, const char *source, size_t nbytes) {
    size_t done = -(uintptr_t)target % CACHE_LINE;
    memcpy(target, source, done);
    for (; done + CACHE_LINE <= nbytes; done += CACHE_LINE) {
        const __m128i *from = (const __m128i *)(source + done);
        __m128i *to = (__m128i *)(target + done);
        _mm_prefetch((const char *)((uintptr_t)from + AHEAD), _MM_HINT_T0);
        __m128i a = _mm_loadu_si128(from), b = _mm_loadu_si128(from + 1);
        __m128i c = _mm_loadu_si128(from + 2), d = _mm_loadu_si128(from + 3);
        _mm_stream_si128(to, a);
        _mm_stream_si128(to + 1, b);
        _mm_stream_si128(to + 2, c);
        _mm_stream_si128(to + 3, d);
    }
    memcpy(target + done, source + done, nbytes - done);
    _mm_sfence(); /* such stores are not ordered with the message that announces them */
}
#else
#define SHORT 0
#define copy_past_cache memcpy
#endif

void copy_bytes(char *target, const char *source, size_t nbytes, bool past_cache) {
    uintptr_t to = (uintptr_t)target, from = (uintptr_t)source;
    bool are_apart = (to > from ? to - from : from - to) >= nbytes;
    if (past_cache && nbytes > SHORT && are_apart) {
        copy_past_cache(target, source, nbytes);
    } else if (nbytes && target != source) {
        memmove(target, source, nbytes);
    }
}

/* The loader picks the widest version that the processor has. Every arm64 has the same vectors. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__) && __has_attribute(target_clones)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

#define BLOCK 256 /* bytes of totals, which stay in registers while every term is read */

static inline float from_bfloat16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

/* To the nearest, and in a tie to the even one, as torch rounds. */
static inline uint16_t to_bfloat16(float number) {
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return (number != number ? 0x7FC00000u : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#define LOAD_INTEGER(x, scale) ((void)(scale), (x))
#define LOAD_FLOAT(x, scale) ((x) * (scale))
#define LOAD_BFLOAT16(x, scale) (from_bfloat16(x) * (scale))
#define AS_IT_IS(x) (x)

#define OP_sum(a, b) ((a) + (b))
#define OP_prod(a, b) ((a) * (b))
/* NaN propagates, and -0 is less than 0: a sum of two zeros is -0 only if both are. */
#define KEEP(a, is_kept, b) (((is_kept) | ((a) != (a))) ? (a) : (b))
#define OP_min(a, b) ((((a) == 0) & ((b) == 0)) ? -(-(a) - (b)) : KEEP(a, (a) < (b), b))
#define OP_max(a, b) ((((a) == 0) & ((b) == 0)) ? (a) + (b) : KEEP(a, (a) > (b), b))

/* Every term of a block is read before the block is written. A tensor may lie at any address. */
#define DEFINE_KERNEL(dtype, op, Stored, Wide, load, store)                                                            \
    static inline __attribute__((always_inline)) void dtype##_##op##_block(char *target, const Term *terms, int count, \
                                                                           size_t first, size_t length, int divisor) { \
        typedef Stored Element __attribute__((aligned(1), may_alias));                                                 \
        Wide totals[BLOCK / sizeof(Wide)];                                                                             \
        for (size_t i = 0; i < length; i++) {                                                                          \
            totals[i] = load(((const Element *)terms->data)[first + i], (Wide)terms->scale);                           \
        }                                                                                                              \
        for (const Term *term = terms + 1; term < terms + count; term++) {                                             \
            __asm__ volatile(""); /* or gcc fuses the loops of two terms into one that has no vectors */               \
            for (size_t i = 0; i < length; i++) {                                                                      \
                Wide next = load(((const Element *)term->data)[first + i], (Wide)term->scale);                         \
                totals[i] = OP_##op(totals[i], next);                                                                  \
            }                                                                                                          \
        }                                                                                                              \
        for (size_t i = 0; divisor > 1 && i < length; i++) {                                                           \
            totals[i] /= (Wide)divisor;                                                                                \
        }                                                                                                              \
        for (size_t i = 0; i < length; i++) {                                                                          \
            ((Element *)target)[first + i] = store(totals[i]);                                                         \
        }                                                                                                              \
    }                                                                                                                  \
    VECTORIZED static void dtype##_##op(char *target, const Term *terms, int count, size_t nbytes, int divisor) {      \
        const size_t length = nbytes / sizeof(Stored), step = BLOCK / sizeof(Wide);                                    \
        size_t first = 0;                                                                                              \
        for (; first + step <= length; first += step) {                                                                \
            dtype##_##op##_block(target, terms, count, first, step, divisor);                                          \
        }                                                                                                              \
        for (; first < length; first++) {                                                                              \
            dtype##_##op##_block(target, terms, count, first, 1, divisor);                                             \
        }                                                                                                              \
    }

#define FLOAT_OPS(X, dtype, Stored, Wide, load, store) \
    X(dtype, sum, Stored, Wide, load, store)           \
    X(dtype, prod, Stored, Wide, load, store)          \
    X(dtype, min, Stored, Wide, load, store)           \
    X(dtype, max, Stored, Wide, load, store)

/* Sums and products wrap around, which C defines for unsigned integers only. */
#define INTEGER_OPS(X, dtype, Ordered, Unsigned)               \
    X(dtype, sum, Unsigned, Unsigned, LOAD_INTEGER, AS_IT_IS)  \
    X(dtype, prod, Unsigned, Unsigned, LOAD_INTEGER, AS_IT_IS) \
    X(dtype, min, Ordered, Ordered, LOAD_INTEGER, AS_IT_IS)    \
    X(dtype, max, Ordered, Ordered, LOAD_INTEGER, AS_IT_IS)

#define ALL_KERNELS(X)                                                  \
    FLOAT_OPS(X, float32, float, float, LOAD_FLOAT, AS_IT_IS)           \
    FLOAT_OPS(X, float64, double, double, LOAD_FLOAT, AS_IT_IS)         \
    FLOAT_OPS(X, bfloat16, uint16_t, float, LOAD_BFLOAT16, to_bfloat16) \
    INTEGER_OPS(X, uint8, uint8_t, uint8_t)                             \
    INTEGER_OPS(X, int32, int32_t, uint32_t)                            \
    INTEGER_OPS(X, int64, int64_t, uint64_t)

#define LIST_KERNEL(dtype, op, ...) {#dtype " " #op, dtype##_##op},

ALL_KERNELS(DEFINE_KERNEL)
const Kernel KERNELS[] = {ALL_KERNELS(LIST_KERNEL)};
const int KERNEL_COUNT = sizeof KERNELS / sizeof *KERNELS;
