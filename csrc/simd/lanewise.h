/* Partial loads and stores one lane at a time, for the 16-byte targets, which have no masked memory access. */

#define FG_PARTIAL_ACCESS(load, store, vector, scalar)                                                         \
    FG_INLINE vector load(const scalar *p, int n) {                                                            \
        if (FG_KNOWN(n == LANES)) return *(const unaligned_##vector *)p;                                       \
        vector x = {p[0]};                                                                                     \
        FG_UNROLL for (int lane = 1; lane < LANES; lane++) if (lane < n) x[lane] = p[lane];                    \
        return x;                                                                                              \
    }                                                                                                          \
    FG_INLINE void store(scalar *p, vector x, int n) {                                                         \
        if (FG_KNOWN(n == LANES) || FG_KNOWN(n == LANES / 2)) {                                                \
            __builtin_memcpy(p, &x, n * sizeof *p);                                                            \
            return;                                                                                            \
        }                                                                                                      \
        p[0] = x[0];                                                                                           \
        FG_UNROLL for (int lane = 1; lane < LANES; lane++) if (lane < n) p[lane] = x[lane];                    \
    }

FG_PARTIAL_ACCESS(vload_lanes, vstore_part_real, vec, real)

FG_INLINE vec vload_part_real(const real *p, int n) {
    if (!FG_KNOWN(n == LANES / 2)) return vload_lanes(p, n);
    typedef uint64_t halves __attribute__((vector_size(16)));
    uint64_t low;
    __builtin_memcpy(&low, p, sizeof low);
    return (vec)(halves){low, 0};
}

#if FG_REAL_BITS == 32
FG_PARTIAL_ACCESS(hload_part, hstore_part, hvec, uint16_t)
#endif

FG_INLINE void vstream_real(real *p, vec x) { vstore_real(p, x); }
FG_INLINE void vstream_fence(void) {}
