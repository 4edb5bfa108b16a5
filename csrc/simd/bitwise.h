/* Masks and exponents by bit operations, for the targets that have no instructions for them (all but AVX-512). */

typedef ivec vmask;

FG_INLINE vmask vlt(vec a, vec b) { return (vmask)(a < b); }
FG_INLINE vmask vle(vec a, vec b) { return (vmask)(a <= b); }
FG_INLINE vmask veq(vec a, vec b) { return (vmask)(a == b); }
FG_INLINE vmask vne(vec a, vec b) { return (vmask)(a != b); }
FG_INLINE vmask vfirst_lanes(int n) { return (vmask)((ivec){FG_LANE_NUMBERS} < (real_int)n); }

FG_INLINE vec vselect(vmask mask, vec if_true, vec if_false); /* from the target */

/* x * 2^n for an integer n of up to twice the normal range. Two factors let the result overflow or be subnormal. */
FG_INLINE vec vscale(vec x, vec n) {
    uvec biased = (uvec)(n + (FG_ROUNDER + 2 * FG_EXPONENT_BIAS)), half = biased >> 1;
    return x * (vec)(half << FG_MANTISSA_BITS) * (vec)((biased - half) << FG_MANTISSA_BITS);
}

/* The m in [0.75, 1.5) for which x = m * 2^exponent. x is positive and finite, and may be subnormal. */
FG_INLINE vec vsplit(vec x, vec *exponent) {
    vmask subnormal = vlt(x, vsplat(FG_BY_PRECISION(0x1p-126f, 0x1p-1022)));
    x *= vselect(subnormal, vsplat(0x1p60), vsplat(1));
    /* The offset carries into the exponent field just when the mantissa is 1.5 or more. */
    uvec biased = ((uvec)x + ((uvec)vsplat(1) - (uvec)vsplat(0.75))) >> FG_MANTISSA_BITS;
    vec offset = vselect(subnormal, vsplat(FG_ROUNDER + FG_EXPONENT_BIAS + 60), vsplat(FG_ROUNDER + FG_EXPONENT_BIAS));
    *exponent = (vec)(biased | (uvec)vsplat(FG_ROUNDER)) - offset;
    return (vec)((uvec)x + (uvec)vsplat(1) - (biased << FG_MANTISSA_BITS));
}
