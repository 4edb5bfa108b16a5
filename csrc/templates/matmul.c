#define FG_REAL_BITS 32
#include "kernel.h"

/* Dense products with one long side, the nodes, and two short ones.
 *
 * buffers: out, a, b, bias (or NULL). extents: rows and columns of out, the depth that is summed over, whether to
 * add to out, and whether the long side is the depth. strides: of out's rows, a's rows, a's depth, b's rows and
 * b's columns. out's columns are contiguous, and so are b's when the depth is long.
 *
 * A tile of ROWS x VECTORS results stays in registers, while a's values are broadcast against a panel of b that
 * stays in L1. A long depth is cut into groups that are fixed by the shapes, so threads change no bits. */

#if defined(FG_TARGET_AVX512) || defined(FG_TARGET_NEON)
enum { ROWS = 6, VECTORS = 4 };
#else
enum { ROWS = 6, VECTORS = 2 };
#endif
enum {
    PANEL = VECTORS * LANES,
    ROW_BLOCK = 8 * ROWS,
    DEPTH_BLOCK = 128,
    LONG_DEPTH_BLOCK = 64,
    GROUP_DEPTH = 512,
    MOST_GROUPS = 64,
    PARTIAL_VALUES = 1 << 22,
    LINE = 64
};

typedef struct {
    const real *a, *b, *start; /* the results start from `start`, or from zero if it is NULL */
    real *out;
    int64_t a_row, a_depth, b_row, start_row, out_row, depth;
    const char *soon, *soon_end; /* memory for the next block, fetched one line per step */
} operands;

FG_INLINE void tile(int rows, int vectors, int tail, operands *p, int64_t row)
{
    const real *a = p->a + row * p->a_row, *b = p->b;
    const int64_t a_row = p->a_row, a_depth = p->a_depth, b_row = p->b_row;
    const char *soon = p->soon, *soon_end = p->soon_end;
    vec sums[ROWS][VECTORS];
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)
#define COUNT(v) ((v) + 1 < vectors ? LANES : tail)
    EACH(r, rows) EACH(v, vectors)
        sums[r][v] = p->start ? vload_part_real(p->start + (row + r) * p->start_row + v * LANES, COUNT(v)) : vsplat(0);
    for (int64_t k = p->depth; k > 0; k--, a += a_depth, b += b_row) {
        vec right[VECTORS];
        EACH(v, vectors) right[v] = vload_part_real(b + v * LANES, COUNT(v));
        if (soon < soon_end) __builtin_prefetch(soon, 0, 2), soon += LINE;
        EACH(r, rows) {
            const vec left = vsplat(a[r * a_row]);
            EACH(v, vectors) sums[r][v] = vfma(left, right[v], sums[r][v]);
        }
    }
    p->soon = soon;
    real *out = p->out + row * p->out_row;
    const int64_t out_row = p->out_row;
    EACH(r, rows) EACH(v, vectors) vstore_part_real(out + r * out_row + v * LANES, sums[r][v], COUNT(v));
}

FG_INLINE void tiles(int vectors, int tail, operands *p, int64_t rows)
{
    int64_t row = 0;
    for (; row + ROWS <= rows; row += ROWS) tile(ROWS, vectors, tail, p, row);
    for (; row + 2 <= rows; row += 2) tile(2, vectors, tail, p, row);
    if (row < rows) tile(1, vectors, tail, p, row);
}

static __attribute__((noinline)) void panel(operands *p, int64_t rows, int64_t columns)
{
    const int tail = (columns - 1) % LANES + 1;
    if (columns >= PANEL) return tiles(VECTORS, LANES, p, rows);
    EACH(v, VECTORS) if ((columns - 1) / LANES == v) tiles(v + 1, tail, p, rows);
}

static void fetch_next(operands *p, const real *next, int64_t count, int64_t stride, int64_t width)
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
    if (posix_memalign((void **)&packed, LINE, (columns + PANEL) * depth * sizeof(real))) return 1;
#pragma omp parallel num_threads(call->threads)
    {
#pragma omp for
        for (int64_t c = 0; c < columns; c += PANEL)
            for (int64_t k = 0; k < depth; k++)
                for (int64_t i = 0; i < smaller(PANEL, columns - c); i++)
                    packed[c * depth + k * PANEL + i] = b[k * strides[3] + (c + i) * strides[4]];
#pragma omp for schedule(guided, 4)
        for (int64_t first = 0; first < rows; first += ROW_BLOCK) {
            const int64_t count = smaller(ROW_BLOCK, rows - first);
            operands p = {.a_row = strides[1], .a_depth = strides[2], .b_row = PANEL, .out_row = strides[0]};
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
                    panel(&p, count, columns - c);
                }
        }
    }
    free(packed);
    return 0;
}

static int long_depth(const fg_call *call)
{
    const int64_t rows = call->extents[0], columns = call->extents[1], depth = call->extents[2], *strides = call->strides;
    const int64_t width = (columns + LANES - 1) / LANES * LANES, size = rows * width;
    const int64_t wanted = smaller(smaller(depth / GROUP_DEPTH, PARTIAL_VALUES / size), MOST_GROUPS);
    const int64_t groups = larger(wanted + wanted % 2, 2);
    const real *a = call->buffers[1], *b = call->buffers[2];
    real *out = call->buffers[0], *partials;
    if (posix_memalign((void **)&partials, LINE, groups * size * sizeof(real))) return 1;
#pragma omp parallel num_threads(call->threads)
    {
#pragma omp for schedule(dynamic)
        for (int64_t group = 0; group < groups; group++) {
            const int64_t first = group * depth / groups, last = (group + 1) * depth / groups;
            operands p = {.a_row = strides[1], .a_depth = strides[2], .b_row = strides[3], .start_row = width, .out_row = width};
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
                    panel(&p, rows, columns - c);
                }
            }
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
