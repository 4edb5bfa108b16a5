#define FG_REAL_BITS 32
#include "kernel.h"

/* Dense products with one long side, the nodes, and two short ones.
 *
 * buffers: out, a, b, and a bias or NULL; when the depth is long, the fourth receives a's sums over it.
 * extents: rows and columns of out, the depth that is summed over, whether to add to out, and whether the long side is
 * the depth. strides: of out's rows, a's rows, a's depth, b's rows and b's columns. out's columns are contiguous, and so
 * are b's when the depth is long.
 *
 * A long depth is cut into groups that are fixed by the shapes, so threads change no bits. */
#ifndef FG_DRIVER_LINKED
#include "product.h"
#endif

enum { ROW_BLOCK = 8 * TILE_ROWS, LONG_DEPTH_BLOCK = 64, GROUP_DEPTH = 512, MOST_GROUPS = 64, PARTIAL_VALUES = 1 << 22 };

static void fetch_next(fg_product *p, const real *next, int64_t count, int64_t stride, int64_t width)
{
    const int dense = count > 0 && stride == width;
    p->soon = dense ? (const char *)next : NULL;
    p->soon_end = dense ? (const char *)(next + count * stride) : NULL;
}

static int long_rows(const fg_call *call)
{
    const int64_t rows = call->extents[0], columns = call->extents[1], depth = call->extents[2], *strides = call->strides;
    const real *a = call->buffers[1], *b = call->buffers[2], *bias = call->buffers[3];
    real *out = call->buffers[0], *packed;
    /* As many blocks for each thread, which matters when there are few. */
    const int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, round = ROW_BLOCK * call->threads;
    const int64_t blocks = smaller((rows + round - 1) / round * call->threads, tiles);
    if (posix_memalign((void **)&packed, LINE, (columns + PANEL) * depth * sizeof(real))) return 1;
#pragma omp parallel num_threads(call->threads)
    {
#pragma omp for
        for (int64_t c = 0; c < columns; c += PANEL)
            fg_pack(packed + c * depth, b + c * strides[4], depth, strides[3], smaller(PANEL, columns - c), strides[4]);
#pragma omp for schedule(guided)
        for (int64_t block = 0; block < blocks; block++) {
            const int64_t first = block * tiles / blocks * TILE_ROWS;
            const int64_t count = smaller((block + 1) * tiles / blocks * TILE_ROWS, rows) - first;
            fg_product p = {.a_row = strides[1], .a_depth = strides[2], .b_row = PANEL, .out_row = strides[0]};
            fetch_next(&p, a + (first + count) * p.a_row, smaller(ROW_BLOCK, rows - first - count), p.a_row, depth);
            for (int64_t r = first; bias && call->extents[3] && r < first + count; r++)
                for (int64_t c = 0; c < columns; c++) out[r * p.out_row + c] += bias[c];
            for (int64_t c = 0; c < columns; c += PANEL)
                for (int64_t k = 0; k < depth; k += DEPTH_BLOCK) {
                    const int adds = k > 0 || call->extents[3];
                    p.a = a + first * p.a_row + k * p.a_depth;
                    p.b = packed + c * depth + k * PANEL;
                    p.out = out + first * p.out_row + c;
                    p.start = adds ? p.out : bias ? bias + c : NULL;
                    p.start_row = adds ? p.out_row : 0;
                    p.depth = smaller(DEPTH_BLOCK, depth - k);
                    fg_panel(&p, count, columns - c);
                }
        }
    }
    free(packed);
    return 0;
}

static int long_depth(const fg_call *call)
{
    const int64_t rows = call->extents[0], columns = call->extents[1], depth = call->extents[2], *strides = call->strides;
    const int64_t width = (columns + LANES - 1) / LANES * LANES, size = rows * width + (rows + LANES - 1) / LANES * LANES;
    const int64_t wanted = smaller(smaller(depth / GROUP_DEPTH, PARTIAL_VALUES / size), MOST_GROUPS);
    const int64_t groups = larger(wanted + wanted % 2, 2);
    const real *a = call->buffers[1], *b = call->buffers[2];
    real *out = call->buffers[0], *sums_of_a = call->buffers[3], *partials;
    if (posix_memalign((void **)&partials, LINE, groups * size * sizeof(real))) return 1;
#pragma omp parallel num_threads(call->threads)
    {
#pragma omp for schedule(dynamic)
        for (int64_t group = 0; group < groups; group++) {
            const int64_t first = group * depth / groups, last = (group + 1) * depth / groups;
            fg_product p = {.a_row = strides[1], .a_depth = strides[2], .b_row = strides[3], .start_row = width, .out_row = width};
            for (int64_t k = first; k == first || k < last; k += LONG_DEPTH_BLOCK) {
                p.depth = smaller(LONG_DEPTH_BLOCK, last - k);
                const int64_t next = k + p.depth, count = smaller(LONG_DEPTH_BLOCK, last - next);
                for (int64_t c = 0; c < columns; c += PANEL) {
                    if (c == 0) fetch_next(&p, b + next * p.b_row, count, p.b_row, columns);
                    if (c == PANEL) fetch_next(&p, a + next * p.a_depth, count, p.a_depth, rows);
                    p.a = a + k * p.a_depth;
                    p.b = b + k * p.b_row + c;
                    p.out = partials + group * size + c;
                    p.start = k > first ? p.out : NULL;
                    fg_panel(&p, rows, columns - c);
                }
                for (int64_t r = 0; sums_of_a && r < rows; r += LANES) { /* while this block of a is in the cache */
                    real *partial = partials + group * size + rows * width + r;
                    const int lanes = (int)smaller(LANES, rows - r);
                    vec sum = vsplat(0);
                    for (int64_t i = k; i < next; i++) sum += vload_part_real(a + i * p.a_depth + r, lanes);
                    vstore_real(partial, k > first ? vload_real(partial) + sum : sum);
                }
            }
        }
#pragma omp for nowait
        for (int64_t r = 0; r < (sums_of_a ? rows : 0); r++) {
            double sum = 0;
            for (int64_t group = 0; group < groups; group++) sum += partials[group * size + rows * width + r];
            sums_of_a[r] = (real)sum;
        }
#pragma omp for
        for (int64_t r = 0; r < rows; r++)
            for (int64_t c = 0; c < columns; c += LANES) {
                vec sum = vsplat(0);
                for (int64_t group = 0; group < groups; group++) sum += vload_real(partials + group * size + r * width + c);
                vstore_part_real(out + r * strides[0] + c, sum, (int)smaller(LANES, columns - c));
            }
    }
    free(partials);
    return 0;
}

int FG_KERNEL(const fg_call *call) { return call->extents[4] ? long_depth(call) : long_rows(call); }
