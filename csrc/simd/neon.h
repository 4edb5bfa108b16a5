/* NEON on 64-bit Arm. */
#include <arm_neon.h>

#include "bitwise.h"
#include "lanewise.h"

#define FG_NEON(name) FG_BY_PRECISION(name##_f32, name##_f64)
typedef FG_BY_PRECISION(float32x4_t, float64x2_t) neon_vec;
typedef FG_BY_PRECISION(uint32x4_t, uint64x2_t) neon_mask;

FG_INLINE vec vselect(vmask mask, vec if_true, vec if_false) {
    return (vec)FG_NEON(vbslq)((neon_mask)mask, (neon_vec)if_true, (neon_vec)if_false);
}

FG_INLINE vec vfma(vec a, vec b, vec c) { return (vec)FG_NEON(vfmaq)((neon_vec)c, (neon_vec)a, (neon_vec)b); }
FG_INLINE vec vsqrt(vec x) { return (vec)FG_NEON(vsqrtq)((neon_vec)x); }
FG_INLINE vec vfloor(vec x) { return (vec)FG_NEON(vrndmq)((neon_vec)x); }
FG_INLINE vec vmax(vec a, vec b) { return (vec)FG_NEON(vmaxq)((neon_vec)a, (neon_vec)b); }
FG_INLINE vec vmin(vec a, vec b) { return (vec)FG_NEON(vminq)((neon_vec)a, (neon_vec)b); }
FG_INLINE vec vat_least(vec x, vec limit) { return vmax(x, limit); }
FG_INLINE vec vat_most(vec x, vec limit) { return vmin(x, limit); }

#if FG_REAL_BITS == 32
FG_INLINE uvec hwiden(hvec x) { return (uvec)vmovl_u16((uint16x4_t)x); }
FG_INLINE hvec hnarrow(uvec x) { return (hvec)vmovn_u32((uint32x4_t)x); }
FG_INLINE vec vfrom_f16(hvec x) { return (vec)vcvt_f32_f16(vreinterpret_f16_u16((uint16x4_t)x)); }
FG_INLINE hvec vto_f16(vec x) { return (hvec)vreinterpret_u16_f16(vcvt_f16_f32((neon_vec)x)); }
#endif
