/* Any CPU that gcc or clang knows: 16-byte vectors and no intrinsics. */
#include "bitwise.h"
#include "lanewise.h"

FG_INLINE vec vselect(vmask mask, vec if_true, vec if_false) {
#if defined(__x86_64__) && FG_REAL_BITS == 64 && !defined(__clang__)
    /* SSE2 cannot compare 64-bit integers, and gcc 12 crashes when it turns a hoisted mask into such a comparison. */
    __asm__("" : "+x"(mask));
#endif
    return (vec)((mask & (ivec)if_true) | (~mask & (ivec)if_false));
}

FG_INLINE vec vfma(vec a, vec b, vec c) { return a * b + c; }

FG_INLINE vec vsqrt(vec x) {
    vec root = x;
    for (int lane = 0; lane < LANES; lane++) root[lane] = FG_LIBM(sqrt)(x[lane]);
    return root;
}

FG_INLINE vec vfloor(vec x) {
    const vec integral = vsplat(FG_BY_PRECISION(0x1p23f, 0x1p52)); /* from here on, every value is an integer */
    vec magnitude = (vec)((uvec)x & ~FG_SIGN_BIT);
    vec nearest = vselect(vlt(magnitude, integral), vwith_sign(magnitude + integral - integral, x), x);
    return vselect(vlt(x, nearest), nearest - 1, nearest);
}

FG_INLINE vec vat_least(vec x, vec limit) { return vselect(vlt(x, limit), limit, x); }
FG_INLINE vec vat_most(vec x, vec limit) { return vselect(vlt(limit, x), limit, x); }

/* A true mask is all ones, which is a NaN. */
FG_INLINE vec vmax(vec a, vec b) { return (vec)((ivec)vat_least(a, b) | vne(b, b)); }
FG_INLINE vec vmin(vec a, vec b) { return (vec)((ivec)vat_most(a, b) | vne(b, b)); }

#if FG_REAL_BITS == 32
FG_INLINE uvec hwiden(hvec x) { return __builtin_convertvector(x, uvec); }
FG_INLINE hvec hnarrow(uvec x) { return __builtin_convertvector(x, hvec); }

#define FG_F16_REBIAS ((127u - 15) << 23)
#define FG_F16_MIN_NORMAL 0x1p-14f

FG_INLINE vec vfrom_f16(hvec x) {
    uvec bits = hwiden(x), magnitude = bits & 0x7fff;
    vec normal = (vec)((magnitude << 13) + FG_F16_REBIAS);
    vec subnormal = __builtin_convertvector((ivec)magnitude, vec) * 0x1p-24f;
    ivec infinite_or_nan = vle(vsplat(0x1p16f), normal) & 0x7f800000;
    vec value = vselect(vlt(normal, vsplat(FG_F16_MIN_NORMAL)), subnormal, (vec)((ivec)normal | infinite_or_nan));
    return vwith_sign(value, (vec)(bits << 16));
}

FG_INLINE hvec vto_f16(vec x) {
    vec magnitude = vat_most((vec)((uvec)x & ~FG_SIGN_BIT), vsplat(0x1p16f)); /* 2^16 encodes as infinity */
    uvec bits = (uvec)magnitude;
    uvec normal = (bits - FG_F16_REBIAS + 0xfff + (bits >> 13 & 1)) >> 13;
    /* Floats next to 0.5 are 2^-24 apart, as float16 subnormals are, so the addition does the rounding. */
    uvec subnormal = (uvec)(magnitude + 0.5f) - (uvec)vsplat(0.5f);
    vec rounded = vselect(vlt(magnitude, vsplat(FG_F16_MIN_NORMAL)), (vec)subnormal, (vec)normal);
    return hnarrow((((uvec)rounded | (uvec)vne(x, x)) & 0x7fff) | ((uvec)x >> 16 & 0x8000));
}
#endif
