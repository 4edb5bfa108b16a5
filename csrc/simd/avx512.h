/* AVX-512 F, DQ, BW and VL. */
#include "x86.h"

typedef FG_BY_PRECISION(__mmask16, __mmask8) vmask;

#define FG_COMPARE FG_BY_PRECISION(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)

FG_INLINE vmask vlt(vec a, vec b) { return FG_COMPARE(a, b, _CMP_LT_OQ); }
FG_INLINE vmask vle(vec a, vec b) { return FG_COMPARE(a, b, _CMP_LE_OQ); }
FG_INLINE vmask veq(vec a, vec b) { return FG_COMPARE(a, b, _CMP_EQ_OQ); }
FG_INLINE vmask vne(vec a, vec b) { return FG_COMPARE(a, b, _CMP_NEQ_UQ); }
FG_INLINE vmask vfirst_lanes(int n) { return (vmask)((1u << n) - 1); }

FG_INLINE vec vselect(vmask mask, vec if_true, vec if_false) {
    return FG_X86(_mm512_mask_blend)(mask, if_false, if_true);
}

FG_INLINE vec vfma(vec a, vec b, vec c) { return FG_X86(_mm512_fmadd)(a, b, c); }
FG_INLINE vec vsqrt(vec x) { return FG_X86(_mm512_sqrt)(x); }
FG_INLINE vec vfloor(vec x) { return FG_X86(_mm512_roundscale)(x, _MM_FROUND_TO_NEG_INF); }

/* x86 returns the second operand when either is NaN. The mask keeps b where b is the NaN. */
FG_INLINE vec vat_least(vec x, vec limit) { return FG_X86(_mm512_max)(limit, x); }
FG_INLINE vec vat_most(vec x, vec limit) { return FG_X86(_mm512_min)(limit, x); }
FG_INLINE vec vmax(vec a, vec b) { return FG_X86(_mm512_mask_max)(b, veq(b, b), b, a); }
FG_INLINE vec vmin(vec a, vec b) { return FG_X86(_mm512_mask_min)(b, veq(b, b), b, a); }

FG_INLINE vec vscale(vec x, vec n) { return FG_X86(_mm512_scalef)(x, n); }

FG_INLINE vec vsplit(vec x, vec *exponent) {
    vec mantissa = FG_X86(_mm512_getmant)(x, _MM_MANT_NORM_p75_1p5, _MM_MANT_SIGN_zero);
    *exponent = FG_X86(_mm512_getexp)(x) - FG_X86(_mm512_getexp)(mantissa);
    return mantissa;
}

FG_INLINE vec vload_part_real(const real *p, int n) {
    if (FG_KNOWN(n == LANES)) return vload_real(p);
    if (FG_KNOWN(n == LANES / 2)) return (vec)_mm512_zextsi256_si512(load_low_of_32(p, 32));
    if (FG_PLAIN_ACCESS(n)) return (vec)_mm512_zextsi128_si512(load_low_of_16(p, n * sizeof *p));
    return FG_X86(_mm512_maskz_loadu)(vfirst_lanes(n), p);
}

FG_INLINE void vstore_part_real(real *p, vec x, int n) {
    if (FG_KNOWN(n == LANES)) vstore_real(p, x);
    else if (FG_PLAIN_ACCESS(n)) store_low_of_32(p, _mm512_castsi512_si256((__m512i)x), n * sizeof *p);
    else FG_X86(_mm512_mask_storeu)(p, vfirst_lanes(n), x);
}

FG_INLINE void vstream_real(real *p, vec x) { FG_X86(_mm512_stream)(p, x); }

#if FG_REAL_BITS == 32
FG_INLINE hvec hload_part(const uint16_t *p, int n) {
    if (FG_PLAIN_ACCESS(n)) return (hvec)load_low_of_32(p, n * sizeof *p);
    return (hvec)_mm256_maskz_loadu_epi16(vfirst_lanes(n), p);
}

FG_INLINE void hstore_part(uint16_t *p, hvec x, int n) {
    if (FG_PLAIN_ACCESS(n)) store_low_of_32(p, (__m256i)x, n * sizeof *p);
    else _mm256_mask_storeu_epi16(p, vfirst_lanes(n), (__m256i)x);
}

FG_INLINE uvec hwiden(hvec x) { return (uvec)_mm512_cvtepu16_epi32((__m256i)x); }
FG_INLINE hvec hnarrow(uvec x) { return (hvec)_mm512_cvtepi32_epi16((__m512i)x); }
FG_INLINE vec vfrom_f16(hvec x) { return _mm512_cvtph_ps((__m256i)x); }
FG_INLINE hvec vto_f16(vec x) { return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#endif
