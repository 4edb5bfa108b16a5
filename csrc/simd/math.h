/* Elementary functions, lane by lane, with no branch and no table.
 *
 * Each reduces its argument to a short interval and evaluates a polynomial there. The coefficients are Chebyshev
 * fits (mpmath.chebyfit) of the function and interval named beside them, highest power first.
 */

FG_INLINE vec vhorner(vec x, const real *coefficients, int count) {
    vec sum = vsplat(coefficients[0]);
    FG_UNROLL for (int i = 1; i < count; i++) sum = vfma(sum, x, vsplat(coefficients[i]));
    return sum;
}

#define FG_POLYNOMIAL(x, coefficients) vhorner(x, coefficients, sizeof coefficients / sizeof(real))

/* ln 2 in two parts. The first is short enough that its product with any exponent is exact. */
#define FG_LN2_HIGH FG_BY_PRECISION(0x1.62e4p-1f, 0x1.62e42feep-1)
#define FG_LN2_LOW FG_BY_PRECISION(0x1.7f7d1cp-20f, 0x1.a39ef35793c76p-33)

/* Beyond these, exp is zero or infinite. */
#define FG_EXP_LOWEST FG_BY_PRECISION(-150, -1100)
#define FG_EXP_HIGHEST FG_BY_PRECISION(89, 710)

/* Beyond this, exp(-x) vanishes beside 1. */
#define FG_EXP_SATURATED FG_BY_PRECISION(20, 40)

/* x = n ln 2 + r with n an integer and |r| <= ln 2 / 2, and exp(r) = 1 + r + r^2 tail. */
typedef struct {
    vec n, r, tail;
} exp_parts;

FG_INLINE exp_parts vexp_parts(vec x) {
    static const real tail[] = { /* (exp(r) - 1 - r) / r^2 on [-0.3467, 0.3467] */
#if FG_REAL_BITS == 32
        0.0013926204f, 0.008363195f, 0.041666556f, 0.16666576f, 0.5f,
#else
        2.51004110820149e-08, 2.7620121717381933e-07, 2.7557268406190795e-06, 2.4801521225986432e-05,
        0.00019841269863088255, 0.0013888888917258759, 0.008333333333330055, 0.04166666666662404,
        0.16666666666666669, 0.5000000000000001,
#endif
    };
    vec n = vfma(x, vsplat((real)1.4426950408889634), vsplat(FG_ROUNDER)) - FG_ROUNDER;
    vec r = vfma(n, vsplat(-FG_LN2_LOW), vfma(n, vsplat(-FG_LN2_HIGH), x));
    return (exp_parts){n, r, FG_POLYNOMIAL(r, tail)};
}

/* exp(x) for x between FG_EXP_LOWEST and FG_EXP_HIGHEST, or NaN. */
FG_INLINE vec vexp_bounded(vec x) {
    exp_parts e = vexp_parts(x);
    return vscale(vfma(vfma(e.tail, e.r, vsplat(1)), e.r, vsplat(1)), e.n);
}

FG_INLINE vec vexp(vec x) {
    return vexp_bounded(vat_most(vat_least(x, vsplat(FG_EXP_LOWEST)), vsplat(FG_EXP_HIGHEST)));
}

/* (exp(x) - 1) / 2^shift, as 2^n (exp(r) - 1) + (2^n - 1), in which nothing cancels near zero. */
FG_INLINE vec vexpm1_shifted(vec x, int shift) {
    exp_parts e = vexp_parts(x);
    vec power = vpow2(e.n - (real)shift);
    return vfma(power, vfma(e.r * e.r, e.tail, e.r), power - (real)1 / (real)(1 << shift));
}

FG_INLINE vec vexpm1(vec x) {
    /* 2^n overflows a little before the result does, hence the shift. It would cost a subnormal its last bit. */
    vec half = vexpm1_shifted(vat_most(vat_least(x, vsplat(-FG_EXP_SATURATED)), vsplat(FG_EXP_HIGHEST)), 1);
    return vselect(vlt(vabs(x), vsplat(0x1p-60)), x, half + half);
}

FG_INLINE vec vtanh(vec x) {
    vec magnitude = vabs(x);
    vec grown = vexpm1_shifted(vat_most(magnitude + magnitude, vsplat(FG_EXP_SATURATED)), 0);
    return vwith_sign(grown / (grown + 2), x);
}

/* By exp(-|x|), which cannot overflow, so the lower tail keeps its relative accuracy down to the subnormals. */
FG_INLINE vec vsigmoid(vec x) {
    vec decayed = vexp_bounded(vat_least((vec)((uvec)x | FG_SIGN_BIT), vsplat(FG_EXP_LOWEST)));
    return vselect(vlt(x, vsplat(0)), decayed, vsplat(1)) / (decayed + 1);
}

/* log(x) + correction, for a correction of the size of a rounding error. */
FG_INLINE vec vlog_plus(vec x, vec correction) {
    static const real tail[] = { /* (2 atanh(s) / s - 2) / s^2 as a function of s^2, on [0, 0.04] */
#if FG_REAL_BITS == 32
        0.29955605f, 0.39979017f, 0.66666716f,
#else
        0.13604015707124079, 0.1321036048513262, 0.15388834677801916, 0.18181738454723026,
        0.22222223037807243, 0.2857142856733919, 0.400000000000078, 0.6666666666666666,
#endif
    };
    /* log(1 + f) = 2 atanh(s) with s = f / (2 + f). As 2s = f - sf, the exact f leads and the rest is small. */
    vec n, f = vsplit(x, &n) - 1;
    vec s = f / (f + 2), square = s * s;
    vec rest = vfma(s, vfma(square, FG_POLYNOMIAL(square, tail), -f), vfma(n, vsplat(FG_LN2_LOW), correction));
    vec finite = vfma(n, vsplat(FG_LN2_HIGH), f + rest);
    vec not_positive = vselect(veq(x, vsplat(0)), vsplat(-FG_INFINITY), vsplat(FG_NAN));
    return vselect(vlt(vsplat(0), x), vselect(vlt(x, vsplat(FG_INFINITY)), finite, x), not_positive);
}

FG_INLINE vec vlog(vec x) { return vlog_plus(x, vsplat(0)); }

FG_INLINE vec vlog1p(vec x) {
    vec sum = x + 1, lost = x - (sum - 1);
    return vselect(veq(sum, vsplat(1)), x, vlog_plus(sum, lost / sum));
}

#define FG_BY_LIBM(name)                                                                                       \
    FG_INLINE vec v##name(vec x) {                                                                             \
        for (int lane = 0; lane < LANES; lane++) x[lane] = FG_LIBM(name)(x[lane]);                             \
        return x;                                                                                              \
    }

FG_BY_LIBM(sin)
FG_BY_LIBM(cos)

FG_INLINE vec vpow(vec a, vec b) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = FG_LIBM(pow)(a[lane], b[lane]);
    return a;
}

#if FG_REAL_BITS == 32
FG_INLINE vec verf(vec x) {
    static const real near[] = { /* erf(x) / x - 1 as a function of x^2, on [0, 1] */
        7.875875e-05f, -0.00080168643f, 0.0051890872f, -0.026854211f, 0.11283594f, -0.37612626f, 0.12837917f,
    };
    static const real far[] = { /* log(erfc(1 + t)) on [0, 3]; from 4 on, erf rounds to 1 */
        -1.3272362e-05f, 0.00022403049f, -0.0018094488f, 0.009732538f,
        -0.041311335f,   -0.84320414f,   -2.6389534f,    -1.8496058f,
    };
    vec a = vat_most(vabs(x), vsplat(4));
    vec below_one = vfma(FG_POLYNOMIAL(a * a, near), a, a);
    vec above_one = 1 - vexp_bounded(FG_POLYNOMIAL(a - 1, far));
    return vwith_sign(vselect(vlt(a, vsplat(1)), below_one, above_one), x);
}
#else
FG_BY_LIBM(erf)
#endif
