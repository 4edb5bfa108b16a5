/* Reductions across lanes.
 *
 * All use one tree: neighbours first, then neighbouring pairs, and so on. So a sum has the same bits whether it
 * comes from vlanes_sum or from any position of vlanes_sums.
 */

FG_INLINE vec vadd(vec a, vec b) { return a + b; }
FG_INLINE vec vmul(vec a, vec b) { return a * b; }

#define FG_PARTNER(lane, distance) ((lane ^ distance) % LANES)
#define FG_REDUCTION(name, combine)                                                                            \
    FG_INLINE real name(vec x) {                                                                               \
        x = combine(x, FG_SHUFFLE(x, x, FG_PARTNER, 1));                                                       \
        if (LANES > 2) x = combine(x, FG_SHUFFLE(x, x, FG_PARTNER, 2));                                        \
        if (LANES > 4) x = combine(x, FG_SHUFFLE(x, x, FG_PARTNER, 4));                                        \
        if (LANES > 8) x = combine(x, FG_SHUFFLE(x, x, FG_PARTNER, 8));                                        \
        return x[0];                                                                                           \
    }

FG_REDUCTION(vlanes_sum, vadd)
FG_REDUCTION(vlanes_prod, vmul)
FG_REDUCTION(vlanes_max, vmax)
FG_REDUCTION(vlanes_min, vmin)

/* A block is 16 bytes. Shuffles within blocks are the cheap ones, so the wide levels of the tree use them. */
enum { BLOCK_LANES = 16 / sizeof(real), BLOCKS = LANES / BLOCK_LANES };

#define FG_IN_BLOCK(lane, odd)                                                                                 \
    (lane / BLOCK_LANES * BLOCK_LANES + 2 * lane % BLOCK_LANES + odd + 2 * lane / BLOCK_LANES % 2 * LANES)
#define FG_OF_BLOCKS(lane, odd) ((lane / BLOCK_LANES * 2 + odd) * BLOCK_LANES + lane % BLOCK_LANES)

/* In each block, the sums of neighbouring lanes of a, then those of b. */
FG_INLINE vec vfold_lanes(vec a, vec b) { return FG_SHUFFLE(a, b, FG_IN_BLOCK, 0) + FG_SHUFFLE(a, b, FG_IN_BLOCK, 1); }

/* The sums of neighbouring blocks of a, then those of b. */
FG_INLINE vec vfold_blocks(vec a, vec b) {
    return FG_SHUFFLE(a, b, FG_OF_BLOCKS, 0) + FG_SHUFFLE(a, b, FG_OF_BLOCKS, 1);
}

/* Lane i of each block is the sum over that block of partials[i]. */
FG_INLINE vec vfold_group(const vec *partials) {
    vec folded = vfold_lanes(partials[0], partials[1]);
    return FG_BY_PRECISION(vfold_lanes(folded, vfold_lanes(partials[2], partials[3])), folded);
}

FG_INLINE vec vfold_two_groups(const vec *partials, int n) {
    vec first = vfold_group(partials);
    return vfold_blocks(first, n > BLOCK_LANES ? vfold_group(partials + BLOCK_LANES) : first);
}

/* out[i] = the sum of the lanes of partials[i], for i < n <= LANES. Both arrays must have room for LANES entries. */
FG_INLINE void vlanes_sums(real *out, const vec *partials, int n) {
    vec sums = BLOCKS == 1 ? vfold_group(partials) : vfold_two_groups(partials, n);
    if (BLOCKS == 4)
        sums = vfold_blocks(sums, n > LANES / 2 ? vfold_two_groups(partials + LANES / 2, n - LANES / 2) : sums);
    vstore_real(out, sums);
}

/* out[i] = the sum of the lanes of partials[i], for i < BLOCK_LANES. */
FG_INLINE void vgroup_sums(real *out, const vec *partials) {
    vec sums = vfold_group(partials);
    if (BLOCKS > 1) sums = vfold_blocks(sums, sums);
    if (BLOCKS > 2) sums = vfold_blocks(sums, sums);
    __builtin_memcpy(out, &sums, BLOCK_LANES * sizeof(real));
}
