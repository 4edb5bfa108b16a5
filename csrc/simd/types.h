/* Scalar and vector types, and the few operations that the target headers build on. */
#include <stdint.h>

#define FG_INLINE static inline __attribute__((always_inline, unused))

#if defined(FG_TARGET_AVX512)
#define FG_VECTOR_BYTES 64
#elif defined(FG_TARGET_AVX2)
#define FG_VECTOR_BYTES 32
#elif defined(FG_TARGET_NEON) || defined(FG_TARGET_PORTABLE)
#define FG_VECTOR_BYTES 16
#else
#error "define one of FG_TARGET_PORTABLE, FG_TARGET_AVX2, FG_TARGET_AVX512 and FG_TARGET_NEON"
#endif

/* FG_BY_PRECISION picks the float32 or the float64 spelling of a name or a constant. */
#if FG_REAL_BITS == 32
#define FG_BY_PRECISION(for32, for64) for32
#elif FG_REAL_BITS == 64
#define FG_BY_PRECISION(for32, for64) for64
#else
#error "define FG_REAL_BITS as 32 or 64"
#endif

#ifdef FG_SIMDE
/* Emulated vectors are wider than the registers, but none crosses a translation unit. */
#pragma GCC diagnostic ignored "-Wpsabi"
#endif

typedef FG_BY_PRECISION(float, double) real;
typedef FG_BY_PRECISION(int32_t, int64_t) real_int;
typedef FG_BY_PRECISION(uint32_t, uint64_t) real_uint;
typedef uint16_t bf16, f16;

#define FG_LANES (FG_VECTOR_BYTES * 8 / FG_REAL_BITS)
enum { LANES = FG_LANES };

typedef real vec __attribute__((vector_size(FG_VECTOR_BYTES)));
typedef real_int ivec __attribute__((vector_size(FG_VECTOR_BYTES)));
typedef real_uint uvec __attribute__((vector_size(FG_VECTOR_BYTES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES))); /* one 16-bit value for each lane */
typedef vec unaligned_vec __attribute__((aligned(1), may_alias));
typedef hvec unaligned_hvec __attribute__((aligned(1), may_alias));

#define FG_MANTISSA_BITS FG_BY_PRECISION(23, 52)
#define FG_EXPONENT_BIAS FG_BY_PRECISION(127, 1023)
#define FG_SIGN_BIT ((real_uint)1 << (FG_REAL_BITS - 1))
#define FG_INFINITY ((real)__builtin_inf())
#define FG_NAN ((real)__builtin_nan(""))
#define FG_LIBM(name) FG_BY_PRECISION(__builtin_##name##f, __builtin_##name)

/* Adding this rounds a small number to an integer, and leaves that integer in the low bits of the sum. */
#define FG_ROUNDER FG_BY_PRECISION(0x1.8p23f, 0x1.8p52)

/* FG_EACH_LANE(f, x) is the list f(0, x), f(1, x), ..., f(LANES - 1, x). */
#define FG_EACH_OF_4(f, x, l) f((l), x), f((l + 1), x), f((l + 2), x), f((l + 3), x)
#define FG_EACH_OF_8(f, x, l) FG_EACH_OF_4(f, x, l), FG_EACH_OF_4(f, x, l + 4)
#if FG_LANES == 2
#define FG_EACH_LANE(f, x) f(0, x), f(1, x)
#elif FG_LANES == 4
#define FG_EACH_LANE(f, x) FG_EACH_OF_4(f, x, 0)
#elif FG_LANES == 8
#define FG_EACH_LANE(f, x) FG_EACH_OF_8(f, x, 0)
#else
#define FG_EACH_LANE(f, x) FG_EACH_OF_8(f, x, 0), FG_EACH_OF_8(f, x, 8)
#endif
#define FG_SAME(lane, x) (x)
#define FG_PLUS(lane, x) (lane + (x))
#define FG_LANE_NUMBERS FG_EACH_LANE(FG_PLUS, 0)

/* Lane l of the result is lane source(l, x) of a followed by b. */
#ifdef __clang__
#define FG_SHUFFLE(a, b, source, x) __builtin_shufflevector(a, b, FG_EACH_LANE(source, x))
#else
#define FG_SHUFFLE(a, b, source, x) __builtin_shuffle(a, b, (ivec){FG_EACH_LANE(source, x)})
#endif

/* Unrolls the next loop, whose count is a small constant once inlined. */
#ifdef __clang__
#define FG_UNROLL _Pragma("clang loop unroll(full)")
#else
#define FG_UNROLL _Pragma("GCC unroll 16")
#endif

/* True when the compiler can prove the condition, so that a special case costs no branch. */
#define FG_KNOWN(condition) (__builtin_constant_p(condition) && (condition))

FG_INLINE vec vsplat(real x) { return (vec){FG_EACH_LANE(FG_SAME, x)}; }
FG_INLINE vec vload_real(const real *p) { return *(const unaligned_vec *)p; }
FG_INLINE void vstore_real(real *p, vec x) { *(unaligned_vec *)p = x; }

/* `magnitude`, whose sign bit must be clear, with the sign of x. */
FG_INLINE vec vwith_sign(vec magnitude, vec x) { return (vec)((uvec)magnitude | ((uvec)x & FG_SIGN_BIT)); }

/* 2^n for an integer n in the range of normal exponents. */
FG_INLINE vec vpow2(vec n) { return (vec)((uvec)(n + (FG_ROUNDER + FG_EXPONENT_BIAS)) << FG_MANTISSA_BITS); }
