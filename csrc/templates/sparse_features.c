#include "kernel.h"

/* The product of a matrix x that is mostly zeros with a weight, and the weight's gradient. FG_REAL_BITS is defined above.
 *
 * extents: the task, the rows and columns of x, the width of the product, and the task's own number.
 * buffers: x, then the task's own. All are contiguous. Zeros are skipped, so the other factor must be finite.
 * `marks` has a bit for each entry of x, set if it is not zero, in words of shape [columns / WORD, rows].
 *
 * Sums run in an order that is fixed by the shapes, so threads change no bits. */
#ifndef FG_DRIVER_LINKED
#include "product.h" /* defines what kernel.h declares */
#endif

enum { SAMPLE, PRODUCT, GRADIENT };
enum { WORD = 64, PER_LINE = LINE / sizeof(real), SAMPLED_RUNS = 256, BYTES_AHEAD = 4096, ROWS_AHEAD = 8 };
enum { GROUP_ROWS = 4096, MOST_GROUPS = 64, PARTIAL_VALUES = 1 << 22 };

FG_INLINE uint64_t nonzero_lanes(vec x)
{
    const vmask mask = vne(x, vsplat(0));
#if defined(FG_TARGET_AVX512)
    return mask;
#elif defined(FG_TARGET_AVX2)
    return (unsigned)FG_X86(_mm256_movemask)((vec)mask);
#else
    const ivec bits = mask & ((ivec){FG_EACH_LANE(FG_SAME, 1)} << (ivec){FG_LANE_NUMBERS});
    real_int all = 0;
    FG_UNROLL for (int lane = 0; lane < LANES; lane++) all |= bits[lane];
    return (uint64_t)all;
#endif
}

FG_INLINE uint64_t nonzeros(const real *x, int64_t count)
{
    uint64_t bits = 0;
    _Pragma("GCC unroll 16") for (int i = 0; i < count; i += LANES)
        bits |= nonzero_lanes(vload_part_real(x + i, (int)smaller(LANES, count - i))) << i;
    return bits;
}

/* Whether at most extents[4] in a thousand entries are not zero. Steps of the golden ratio follow no pattern of x. */
static int is_sparse(const fg_call *call)
{
    const real *x = call->buffers[0];
    const double last = (double)(call->extents[1] * call->extents[2] - PER_LINE);
    int64_t left = call->extents[4] * SAMPLED_RUNS * PER_LINE / 1000;
    for (uint32_t run = 0; run < SAMPLED_RUNS && left >= 0; run++)
        left -= __builtin_popcountll(nonzeros(x + (int64_t)(run * 0x9e3779b9u * 0x1p-32 * last), PER_LINE));
    return left >= 0;
}

/* out = start + the sum of values[i] * rows[i], for `vectors` vectors from column c on. The last has `tail` lanes. */
FG_INLINE void combine_rows(int vectors, int tail, real *out, const real *start, const real *const *rows,
                            const real *values, int64_t count, int64_t c)
{
    vec sums[8];
#define COUNT(v) ((v) + 1 < vectors ? LANES : tail)
    FG_UNROLL for (int v = 0; v < vectors; v++) sums[v] = start ? vload_part_real(start + c + v * LANES, COUNT(v)) : vsplat(0);
    for (int64_t i = 0; i < count; i++) {
        const vec value = vsplat(values[i]);
        const real *row = rows[i] + c;
        FG_UNROLL for (int v = 0; v < vectors; v++) sums[v] = vfma(value, vload_real(row + v * LANES), sums[v]);
    }
    FG_UNROLL for (int v = 0; v < vectors; v++) vstore_part_real(out + c + v * LANES, sums[v], COUNT(v));
#undef COUNT
}

/* buffers: x, marks or NULL, out, the weight [width, columns], and a bias or NULL. extents[4]: whether to add to out. */
static int product(const fg_call *call)
{
    const int64_t rows = call->extents[1], columns = call->extents[2], width = call->extents[3], adds = call->extents[4];
    const int64_t padded = (width + LANES - 1) / LANES * LANES;
    const real *x = call->buffers[0], *weight = call->buffers[3], *bias = call->buffers[4];
    uint64_t *marks = call->buffers[1];
    real *out = call->buffers[2], *packed;
    int failed = 0;
    if (posix_memalign((void **)&packed, LINE, columns * padded * sizeof(real))) return 1;
#pragma omp parallel num_threads(call->threads) reduction(| : failed)
    {
        const real **picked = malloc(columns * (sizeof(real *) + sizeof(real)));
        failed = !picked;
#pragma omp for
        for (int64_t first = 0; first < columns; first += PER_LINE)
            for (int64_t c = 0; c < padded; c++)
                for (int64_t k = first; k < smaller(first + PER_LINE, columns); k++)
                    packed[k * padded + c] = c < width ? weight[c * columns + k] : 0;
#pragma omp for schedule(guided, WORD)
        for (int64_t r = 0; r < rows; r++) {
            if (!picked) continue;
            real *values = (real *)(picked + columns), *own = out + r * width;
            int64_t count = 0, c = 0;
            for (int64_t k = 0; k < columns; k += WORD) {
                const real *at = x + r * columns + k;
                FG_UNROLL for (int i = 0; i < WORD; i += PER_LINE) vprefetch((const void *)((uintptr_t)(at) + i * sizeof(real) + BYTES_AHEAD));
                uint64_t bits = k + WORD <= columns ? nonzeros(at, WORD) : nonzeros(at, columns - k);
                if (marks) marks[k / WORD * rows + r] = bits;
                for (; bits; bits &= bits - 1, count++) {
                    const int i = __builtin_ctzll(bits);
                    picked[count] = packed + (k + i) * padded, values[count] = at[i];
                }
            }
            for (int64_t i = 0; adds && bias && i < width; i++) own[i] += bias[i];
            const real *start = adds ? own : bias;
            for (; c + 8 * LANES <= width; c += 8 * LANES) combine_rows(8, LANES, own, start, picked, values, count, c);
            for (; c + 4 * LANES <= width; c += 4 * LANES) combine_rows(4, LANES, own, start, picked, values, count, c);
            for (; c + 2 * LANES <= width; c += 2 * LANES) combine_rows(2, LANES, own, start, picked, values, count, c);
            for (; c < width; c += LANES) combine_rows(1, (int)smaller(LANES, width - c), own, start, picked, values, count, c);
        }
        free(picked);
    }
    free(packed);
    return failed;
}

/* sums[i] += x[i] * row for each bit i, for `vectors` vectors. The last has `tail` lanes. */
FG_INLINE void spread_row(int vectors, int tail, real *sums, int64_t stride, const real *row, const real *x, uint64_t bits)
{
    vec held[8];
    FG_UNROLL for (int v = 0; v < vectors; v++) held[v] = vload_part_real(row + v * LANES, v + 1 < vectors ? LANES : tail);
    for (; bits; bits &= bits - 1) {
        const int i = __builtin_ctzll(bits);
        const vec value = vsplat(x[i]);
        real *sum = sums + i * stride;
        FG_UNROLL for (int v = 0; v < vectors; v++) vstore_real(sum + v * LANES, vfma(value, held[v], vload_real(sum + v * LANES)));
    }
}

/* buffers: x, marks, out [width, columns], and the product's gradient. A thread takes one word of a group of rows. */
static int gradient(const fg_call *call)
{
    const int64_t rows = call->extents[1], columns = call->extents[2], width = call->extents[3];
    const int64_t padded = (width + LANES - 1) / LANES * LANES, words = (columns + WORD - 1) / WORD, size = words * WORD * padded;
    const int64_t groups = larger(smaller(smaller(rows / GROUP_ROWS, PARTIAL_VALUES / size), MOST_GROUPS), 1);
    const real *x = call->buffers[0], *grad = call->buffers[3];
    const uint64_t *marks = call->buffers[1];
    real *out = call->buffers[2], *partials;
    if (posix_memalign((void **)&partials, LINE, groups * size * sizeof(real))) return 1;
#pragma omp parallel num_threads(call->threads)
    {
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < groups * words; task++) {
            const int64_t group = task / words, word = task % words, last = (group + 1) * rows / groups;
            const uint64_t *bits = marks + word * rows;
            real *sums = memset(partials + task * WORD * padded, 0, WORD * padded * sizeof(real));
            for (int64_t r = group * rows / groups; r < last; r++) {
                const real *at = x + r * columns + word * WORD, *row = grad + r * width;
                const int64_t ahead = r + ROWS_AHEAD < last ? ROWS_AHEAD : 0;
                FG_UNROLL for (int i = 0; i < WORD; i += PER_LINE) { /* only the lines that will be read, with no branch */
                    const uint64_t soon = bits[r + ahead] >> i & ((1 << PER_LINE) - 1);
                    vprefetch(at + ((ahead * columns + i + __builtin_ctzll(soon | 1 << PER_LINE)) & -(int64_t)(soon != 0)));
                }
                if (!bits[r]) continue;
                int64_t c = 0;
                for (; c + 8 * LANES <= width; c += 8 * LANES) spread_row(8, LANES, sums + c, padded, row + c, at, bits[r]);
                for (; c + 4 * LANES <= width; c += 4 * LANES) spread_row(4, LANES, sums + c, padded, row + c, at, bits[r]);
                for (; c + 2 * LANES <= width; c += 2 * LANES) spread_row(2, LANES, sums + c, padded, row + c, at, bits[r]);
                for (; c < width; c += LANES) spread_row(1, (int)smaller(LANES, width - c), sums + c, padded, row + c, at, bits[r]);
            }
        }
#pragma omp for
        for (int64_t first = 0; first < columns; first += PER_LINE) {
            real *sums = partials + first * padded;
            for (int64_t group = 1; group < groups; group++)
                for (int64_t i = 0; i < PER_LINE * padded; i += LANES)
                    vstore_real(sums + i, vload_real(sums + i) + vload_real(sums + group * size + i));
            for (int64_t c = 0; c < width; c++)
                for (int64_t k = 0; k < smaller(PER_LINE, columns - first); k++) out[c * columns + first + k] = sums[k * padded + c];
        }
    }
    free(partials);
    return 0;
}

/* SAMPLE returns its answer. The others return 0, or 1 if memory ran out. */
int FG_KERNEL(const fg_call *call)
{
    return call->extents[0] == SAMPLE ? is_sparse(call) : call->extents[0] == PRODUCT ? product(call) : gradient(call);
}
