/* bfloat16 and float16 as storage: loads widen to float32, and stores round to nearest even. */

FG_INLINE vec vfrom_bf16(hvec x) { return (vec)(hwiden(x) << 16); }

FG_INLINE hvec vto_bf16(vec x) {
    uvec bits = (uvec)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    /* Rounding could carry a NaN into infinity or zero. */
    return hnarrow((uvec)vselect(vne(x, x), vsplat(FG_NAN), (vec)rounded) >> 16);
}

#define FG_HALF_ACCESS(S)                                                                                      \
    FG_INLINE vec vload_##S(const S *p) { return vfrom_##S(*(const unaligned_hvec *)p); }                      \
    FG_INLINE vec vload_part_##S(const S *p, int n) { return vfrom_##S(hload_part(p, n)); }                    \
    FG_INLINE vec vload_splat_##S(const S *p) { return vfrom_##S((hvec){FG_EACH_LANE(FG_SAME, *p)}); }         \
    FG_INLINE void vstore_##S(S *p, vec x) { *(unaligned_hvec *)p = vto_##S(x); }                              \
    FG_INLINE void vstore_part_##S(S *p, vec x, int n) { hstore_part(p, vto_##S(x), n); }                      \
    FG_INLINE void vstore_first_##S(S *p, vec x) { *p = vto_##S(x)[0]; }

FG_HALF_ACCESS(bf16)
FG_HALF_ACCESS(f16)
