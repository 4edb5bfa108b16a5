/* What AVX2 and AVX-512 share: the intrinsics, and memory access narrower than a vector. */

#if defined(FG_SIMDE)
#include "emulated.h"
#elif !defined(__clang__) && __GNUC__ == 12 && !defined(_IMMINTRIN_H_INCLUDED)
/* Parsing all of <immintrin.h> takes gcc longer than compiling a small kernel, so take only the parts in use.
 * They ask for the umbrella's guard, which is private to gcc: hence only for the versions known to work. */
#include <smmintrin.h>
#define _IMMINTRIN_H_INCLUDED
#include <avxintrin.h>
#include <avx2intrin.h>
#ifdef FG_TARGET_AVX512
#include <avx512fintrin.h>
typedef unsigned int __mmask32; /* all that is needed of the largest part, <avx512vlintrin.h> */
#include <avx512vlbwintrin.h>
#else
#include <f16cintrin.h>
#include <fmaintrin.h>
#endif
#undef _IMMINTRIN_H_INCLUDED
#else
#include <immintrin.h>
#endif

#define FG_X86(name) FG_BY_PRECISION(name##_ps, name##_pd)

/* Whether n lanes are known to make one plain load or store. */
#define FG_PLAIN_ACCESS(n) FG_KNOWN(((n) & ((n) - 1)) == 0)

/* In these four, `bytes` is a constant power of two, and loads zero the rest of the register. */
FG_INLINE __m128i load_low_of_16(const void *p, int bytes) {
    if (bytes >= 16) return _mm_loadu_si128((const __m128i *)p);
    if (bytes == 8) return _mm_loadl_epi64((const __m128i *)p);
    uint32_t low = 0;
    __builtin_memcpy(&low, p, bytes == 4 ? 4 : 2);
    return _mm_cvtsi32_si128((int32_t)low);
}

FG_INLINE __m256i load_low_of_32(const void *p, int bytes) {
    return bytes >= 32 ? _mm256_loadu_si256((const __m256i *)p) : _mm256_zextsi128_si256(load_low_of_16(p, bytes));
}

FG_INLINE void store_low_of_16(void *p, __m128i x, int bytes) {
    int32_t low = _mm_cvtsi128_si32(x);
    if (bytes >= 16) _mm_storeu_si128((__m128i *)p, x);
    else if (bytes == 8) _mm_storel_epi64((__m128i *)p, x);
    else __builtin_memcpy(p, &low, bytes == 4 ? 4 : 2);
}

FG_INLINE void store_low_of_32(void *p, __m256i x, int bytes) {
    if (bytes >= 32) _mm256_storeu_si256((__m256i *)p, x);
    else store_low_of_16(p, _mm256_castsi256_si128(x), bytes);
}

FG_INLINE void vstream_fence(void) { _mm_sfence(); }
