/* The AVX-512 intrinsics on a CPU without them, for tests only: SIMDe, and here what its version 0.7.4 lacks
 * or rounds differently from the hardware. Each fallback covers only the arguments that avx512.h passes. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/blend.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/roundscale.h>
#include <simde/x86/avx512/sqrt.h>
#include <simde/x86/f16c.h>

#define __m512i simde__m512i
#define __mmask8 simde__mmask8
#define __mmask16 simde__mmask16

/* Out of line, which keeps large kernels quick to compile. */
#define FG_FALLBACK static __attribute__((noinline, unused))

FG_FALLBACK vec emulated_fmadd(vec a, vec b, vec c) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = FG_LIBM(fma)(a[lane], b[lane], c[lane]);
    return a;
}

FG_FALLBACK vec emulated_scalef(vec x, vec n) {
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = n[lane] == n[lane] ? FG_LIBM(ldexp)(x[lane], (int)n[lane]) : n[lane];
    return x;
}

FG_FALLBACK vec emulated_getexp(vec x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = FG_LIBM(logb)(x[lane]);
    return x;
}

FG_FALLBACK vec emulated_getmant(vec x) {
    for (int lane = 0, exponent; lane < LANES; lane++) {
        real mantissa = FG_LIBM(fabs)(FG_LIBM(frexp)(x[lane], &exponent));
        x[lane] = mantissa < 0.75 ? 2 * mantissa : mantissa;
    }
    return x;
}

FG_FALLBACK void emulated_masked_copy(void *to, const void *from, unsigned mask, int size) {
    for (int lane = 0; lane < LANES; lane++)
        if (mask >> lane & 1) __builtin_memcpy((char *)to + lane * size, (const char *)from + lane * size, size);
}

#define FG_MASKED_LOAD(type, mask, p) ({ type to = {0}; emulated_masked_copy(&to, p, mask, sizeof *(p)); to; })
#define FG_MASKED_STORE(p, mask, x) ({ __auto_type from = x; emulated_masked_copy(p, &from, mask, sizeof *(p)); })
#define FG_ZERO_EXTEND(x) ({ __auto_type low = x; uvec all = {0}; __builtin_memcpy(&all, &low, sizeof low); all; })

#undef _mm512_fmadd_ps
#undef _mm512_fmadd_pd
#undef _mm512_scalef_ps
#undef _mm512_scalef_pd
#undef _mm512_getexp_ps
#undef _mm512_getexp_pd
#undef _mm512_getmant_ps
#undef _mm512_getmant_pd
#undef _mm512_maskz_loadu_ps
#undef _mm512_maskz_loadu_pd
#undef _mm512_mask_storeu_ps
#undef _mm512_mask_storeu_pd
#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_fmadd_pd emulated_fmadd
#define _mm512_scalef_ps emulated_scalef
#define _mm512_scalef_pd emulated_scalef
#define _mm512_getexp_ps emulated_getexp
#define _mm512_getexp_pd emulated_getexp
#define _mm512_getmant_ps(x, interval, sign) emulated_getmant(x)
#define _mm512_getmant_pd(x, interval, sign) emulated_getmant(x)
#define _mm512_maskz_loadu_ps(mask, p) FG_MASKED_LOAD(vec, mask, p)
#define _mm512_maskz_loadu_pd(mask, p) FG_MASKED_LOAD(vec, mask, p)
#define _mm512_mask_storeu_ps FG_MASKED_STORE
#define _mm512_mask_storeu_pd FG_MASKED_STORE
#define _mm512_stream_ps(p, x) (*(vec *)(p) = (x))
#define _mm512_stream_pd(p, x) (*(vec *)(p) = (x))
#define _mm512_zextsi128_si512 FG_ZERO_EXTEND
#define _mm512_zextsi256_si512 FG_ZERO_EXTEND

#if FG_REAL_BITS == 32
typedef union {
    vec floats;
    hvec halves;
    simde__m256 eight_floats[2];
    simde__m128i eight_halves[2];
} emulated_register;

FG_FALLBACK vec emulated_cvtph(hvec x) {
    emulated_register from = {.halves = x}, to;
    for (int i = 0; i < 2; i++) to.eight_floats[i] = simde_mm256_cvtph_ps(from.eight_halves[i]);
    return to.floats;
}

FG_FALLBACK hvec emulated_cvtps(vec x) {
    emulated_register from = {.floats = x}, to;
    for (int i = 0; i < 2; i++) to.eight_halves[i] = simde_mm256_cvtps_ph(from.eight_floats[i], 0);
    return to.halves;
}

#undef _mm256_maskz_loadu_epi16
#undef _mm256_mask_storeu_epi16
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm256_maskz_loadu_epi16(mask, p) FG_MASKED_LOAD(hvec, mask, p)
#define _mm256_mask_storeu_epi16 FG_MASKED_STORE
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((hvec)(x), uvec)
#define _mm512_cvtepi32_epi16(x) __builtin_convertvector((uvec)(x), hvec)
#define _mm512_cvtph_ps(x) emulated_cvtph((hvec)(x))
#define _mm512_cvtps_ph(x, rounding) emulated_cvtps(x)
#endif
