/* AVX2 with FMA and F16C. */
#include "bitwise.h"
#include "x86.h"

FG_INLINE vec vselect(vmask mask, vec if_true, vec if_false) {
    return FG_X86(_mm256_blendv)(if_false, if_true, (vec)mask);
}

FG_INLINE vec vfma(vec a, vec b, vec c) { return FG_X86(_mm256_fmadd)(a, b, c); }
FG_INLINE vec vsqrt(vec x) { return FG_X86(_mm256_sqrt)(x); }
FG_INLINE vec vfloor(vec x) { return FG_X86(_mm256_round)(x, _MM_FROUND_TO_NEG_INF); }

/* x86 returns the second operand when either is NaN. */
FG_INLINE vec vat_least(vec x, vec limit) { return FG_X86(_mm256_max)(limit, x); }
FG_INLINE vec vat_most(vec x, vec limit) { return FG_X86(_mm256_min)(limit, x); }

/* A true mask is all ones, which is a NaN. */
FG_INLINE vec vmax(vec a, vec b) { return FG_X86(_mm256_or)(vat_least(a, b), (vec)vne(b, b)); }
FG_INLINE vec vmin(vec a, vec b) { return FG_X86(_mm256_or)(vat_most(a, b), (vec)vne(b, b)); }

/* Masked stores are microcoded on AMD, so store a piece for each bit of the size, which is even and below 16. */
FG_INLINE void store_pieces(char *p, __m128i x, int bytes) {
    if (bytes & 8) {
        store_low_of_16(p, x, 8);
        x = _mm_srli_si128(x, 8);
    }
    if (bytes & 4) {
        store_low_of_16(p + (bytes & 8), x, 4);
        x = _mm_srli_si128(x, 4);
    }
    if (bytes & 2) store_low_of_16(p + (bytes & 12), x, 2);
}

FG_INLINE vec vload_part_real(const real *p, int n) {
    if (FG_PLAIN_ACCESS(n)) return (vec)load_low_of_32(p, n * sizeof *p);
    return FG_X86(_mm256_maskload)(p, (__m256i)vfirst_lanes(n));
}

FG_INLINE void vstore_part_real(real *p, vec x, int n) {
    if (n == LANES) {
        vstore_real(p, x);
        return;
    }
    __m128i rest = _mm256_castsi256_si128((__m256i)x);
    if (n & LANES / 2) {
        store_low_of_16(p, rest, 16);
        rest = _mm256_extracti128_si256((__m256i)x, 1);
    }
    store_pieces((char *)(p + (n & LANES / 2)), rest, (n & (LANES / 2 - 1)) * sizeof *p);
}

FG_INLINE void vstream_real(real *p, vec x) { FG_X86(_mm256_stream)(p, x); }

#if FG_REAL_BITS == 32
/* The masked load moves pairs of values, so the last value comes by a broadcast. */
FG_INLINE hvec hload_part(const uint16_t *p, int n) {
    if (FG_PLAIN_ACCESS(n)) return (hvec)load_low_of_16(p, n * sizeof *p);
    const hvec lanes = {FG_LANE_NUMBERS};
    __m128i pairs = _mm_maskload_epi32((const int *)p, _mm_cmpgt_epi32(_mm_set1_epi32(n), _mm_setr_epi32(1, 3, 5, 7)));
    return (hvec)pairs | ((hvec)(lanes == (uint16_t)(n - 1)) & p[n - 1]);
}

FG_INLINE void hstore_part(uint16_t *p, hvec x, int n) {
    if (n == LANES) store_low_of_16(p, (__m128i)x, 16);
    else store_pieces((char *)p, (__m128i)x, n * sizeof *p);
}

FG_INLINE uvec hwiden(hvec x) { return (uvec)_mm256_cvtepu16_epi32((__m128i)x); }

FG_INLINE hvec hnarrow(uvec x) {
    return (hvec)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}

FG_INLINE vec vfrom_f16(hvec x) { return _mm256_cvtph_ps((__m128i)x); }
FG_INLINE hvec vto_f16(vec x) { return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#endif
