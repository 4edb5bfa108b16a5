/* Elementary functions, lane by lane, with no table, and no branch for ordinary arguments.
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

#if FG_REAL_BITS == 32
/* sin(x + phase pi) for a phase of 0 or 1/2. In double precision, two parts of pi reduce any argument below 2^20. */
FG_INLINE vec vsin_shifted(vec x, double phase) {
    typedef double wide __attribute__((vector_size(2 * FG_VECTOR_BYTES)));
    typedef uint64_t uwide __attribute__((vector_size(2 * FG_VECTOR_BYTES)));
    static const double ratio[] = { /* sin(r) / r as a function of r^2, on [0, 2.47] */
        -2.3888019773465586e-08, 2.7525203246626232e-06, -0.00019840859900666934,
        0.008333330964337965,    -0.16666666616554326,   0.9999999999828115,
    };
    wide a = __builtin_convertvector(x, wide), rounded = a * 0.3183098861837907 + phase + 0x1.8p52;
    wide n = rounded - 0x1.8p52 - phase, r = a - n * 0x1.921fb544p+1 - n * 0x1.0b4611a626331p-33;
    wide square = r * r, sum = square * ratio[0] + ratio[1];
    FG_UNROLL for (int i = 2; i < 6; i++) sum = sum * square + ratio[i];
    vec result = __builtin_convertvector((wide)((uwide)(r * sum) ^ (uwide)rounded << 63), vec);
    if (__builtin_expect(!(vlanes_max(vabs(x)) < 0x1p20f), 0))
        for (int lane = 0; lane < LANES; lane++)
            if (!(__builtin_fabsf(x[lane]) < 0x1p20f))
                result[lane] = phase ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
    return result;
}

FG_INLINE vec vsin(vec x) { return vsin_shifted(x, 0); }
FG_INLINE vec vcos(vec x) { return vsin_shifted(x, 0.5); }
#else
FG_BY_LIBM(sin)
FG_BY_LIBM(cos)
#endif

/* The angle within the first octant, mirrored into its own. */
FG_INLINE vec vatan2(vec y, vec x) {
    static const real tail[] = { /* (atan(t) / t - 1) / t^2 as a function of t^2, on [0, 0.172] */
#if FG_REAL_BITS == 32
        -0.064467195f, 0.10742158f, -0.1426381f, 0.19999536f, -0.33333332f,
#else
        -0.019140021905694565, 0.03920151873355892, -0.050844051701967326, 0.05857949051651406,
        -0.06664488411798739, 0.07692181553432291, -0.0909090450755384, 0.11111111013517383,
        -0.14285714284644896, 0.19999999999995416, -0.3333333333333333,
#endif
    };
    const real eighth = (real)0.7853981633974483; /* of a turn */
    vec small = vmin(vabs(y), vabs(x)), large = vmax(vabs(y), vabs(x));
    vec ratio = vselect(veq(large, vsplat(0)), large, vselect(veq(small, large), vsplat(1), small / large));
    vmask steep = vlt(vsplat((real)0.4142), ratio);
    vec t = vselect(steep, (ratio - 1) / (ratio + 1), ratio), square = t * t;
    vec angle = vfma(t * square, FG_POLYNOMIAL(square, tail), t) + vselect(steep, vsplat(eighth), vsplat(0));
    angle = vselect(vlt(vabs(x), vabs(y)), 2 * eighth - angle, angle);
    angle = vselect(vlt(vwith_sign(vsplat(1), x), vsplat(0)), 4 * eighth - angle, angle);
    return vwith_sign(vabs(angle), y);
}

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
