/* The SIMD layer: all that a generated kernel knows about the hardware.
 *
 * Define FG_REAL_BITS (32 or 64) and one FG_TARGET_*, then include this file. Compile with -ffp-contract=off
 * and never with -ffast-math: the maths depends on each rounding as written.
 *
 * Most of the layer is written once, with the vector extensions of gcc and clang. A target header supplies:
 *
 *   vfma, vsqrt, vfloor         a * b + c, fused where the hardware can; square root; floor
 *   vmax, vmin                  NaN in either propagates; an accumulator belongs in the first argument
 *   vat_least, vat_most         cheaper forms for a limit that is never NaN
 *   vmask, vlt, vle, veq, vne   IEEE comparisons: only vne is true on NaN
 *   vselect, vfirst_lanes       a choice by mask; the mask of the first n lanes
 *   vscale, vsplit              x * 2^n, and x as mantissa and exponent
 *   vload_part_real, vstore_part_real, hload_part, hstore_part
 *                               the first n lanes, 1 <= n <= LANES; loads zero the rest; no access past n
 *   vstream_real, vstream_fence a store to an aligned address that bypasses the cache, and its fence
 *   hwiden, hnarrow             between 16-bit and 32-bit lanes (float32 only, like every h function)
 *   vfrom_f16, vto_f16          float16 conversions, rounding to nearest even
 */
#ifndef FG_SIMD_H
#define FG_SIMD_H

#include "types.h"

#if defined(FG_TARGET_AVX512)
#include "avx512.h"
#elif defined(FG_TARGET_AVX2)
#include "avx2.h"
#elif defined(FG_TARGET_NEON)
#include "neon.h"
#else
#include "portable.h"
#endif

FG_INLINE real vfirst(vec x) { return x[0]; }
FG_INLINE vec vabs(vec x) { return (vec)((uvec)x & ~FG_SIGN_BIT); }
FG_INLINE vec vkeep_first(int n, vec first, vec rest) { return vselect(vfirst_lanes(n), first, rest); }

FG_INLINE vec vload_splat_real(const real *p) { return vsplat(*p); }
FG_INLINE void vstore_first_real(real *p, vec x) { *p = x[0]; }
FG_INLINE void vprefetch(const void *p) { __builtin_prefetch(p); }

#include "horizontal.h"
#include "math.h"
#include "random.h"
#if FG_REAL_BITS == 32
#include "half.h"
#endif

#endif
