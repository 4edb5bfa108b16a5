/* The one microkernel for matrix products, on edges and on nodes. kernel.h declares what is used from here.
 *
 * A tile of TILE_ROWS x TILE_VECTORS results stays in registers, while a's values are broadcast against a panel of b
 * that stays in L1. Each result is one chain of fused multiply-adds in the order of the depth, however it is tiled. */
#ifndef FG_PRODUCT_H
#define FG_PRODUCT_H
#include "kernel.h"

#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

FG_INLINE void product_tile(int rows, int vectors, int tail, fg_product *p, int64_t row)
{
    const real *a = p->a + row * p->a_row, *b = p->b;
    const int64_t a_row = p->a_row, a_depth = p->a_depth, b_row = p->b_row;
    vec sums[TILE_ROWS][TILE_VECTORS];
#define COUNT(v) ((v) + 1 < vectors ? LANES : tail)
    EACH(r, rows) EACH(v, vectors)
        sums[r][v] = p->start ? vload_part_real(p->start + (row + r) * p->start_row + v * LANES, COUNT(v)) : vsplat(0);
    for (int64_t k = p->depth / 2; k > 0 && p->soon < p->soon_end; k--, p->soon += LINE) __builtin_prefetch(p->soon, 0, 2);
    _Pragma("GCC unroll 2") for (int64_t k = p->depth; k > 0; k--, a += a_depth, b += b_row) {
        vec right[TILE_VECTORS];
        EACH(v, vectors) right[v] = vload_part_real(b + v * LANES, COUNT(v));
        EACH(r, rows) {
            const vec left = vsplat(a[r * a_row]);
            EACH(v, vectors) sums[r][v] = vfma(left, right[v], sums[r][v]);
        }
    }
    real *out = p->out + row * p->out_row;
    const int64_t out_row = p->out_row;
    EACH(r, rows) EACH(v, vectors) vstore_part_real(out + r * out_row + v * LANES, sums[r][v], COUNT(v));
#undef COUNT
}

FG_INLINE void product_tiles(int vectors, int tail, fg_product *p, int64_t rows)
{
    int64_t row = 0;
    /* Eight rows left go as two fours: fewer sums than that leave the units waiting for one another. */
    for (; row + TILE_ROWS <= rows && rows - row != 8; row += TILE_ROWS) product_tile(TILE_ROWS, vectors, tail, p, row);
    for (; vectors == TILE_VECTORS && row + 4 <= rows; row += 4) product_tile(4, vectors, tail, p, row);
    for (; row + 2 <= rows; row += 2) product_tile(2, vectors, tail, p, row);
    if (row < rows) product_tile(1, vectors, tail, p, row);
}

FG_DRIVER __attribute__((noinline)) void fg_panel(fg_product *p, int64_t rows, int64_t columns)
{
    const int tail = (columns - 1) % LANES + 1;
    if (columns >= PANEL) return product_tiles(TILE_VECTORS, LANES, p, rows);
    EACH(v, TILE_VECTORS) if ((columns - 1) / LANES == v) product_tiles(v + 1, tail, p, rows);
}

FG_DRIVER void fg_pack(real *packed, const real *b, int64_t depth, int64_t depth_stride, int64_t columns, int64_t column_stride)
{
    for (int64_t c = 0; c < columns; c += PANEL) {
        const int64_t count = smaller(PANEL, columns - c);
        real *const panel = packed + c * depth;
        if (column_stride == 1) {
            for (int64_t k = 0; k < depth; k++) memcpy(panel + k * PANEL, b + k * depth_stride + c, count * sizeof(real));
            continue;
        }
        /* A few columns at a time, since weights are seldom in the cache and few streams are fetched ahead. */
        for (int64_t first = 0; first < count; first += 8)
            for (int64_t k = 0; k < depth; k++)
                for (int64_t i = first; i < smaller(first + 8, count); i++)
                    panel[k * PANEL + i] = b[k * depth_stride + (c + i) * column_stride];
    }
}

FG_DRIVER void fg_multiply(real *out, const real *a, int64_t rows, int64_t depth, const real *packed, int64_t columns)
{
    fg_product p = {.a_row = depth, .a_depth = 1, .b_row = PANEL, .start_row = columns, .out_row = columns};
    for (int64_t c = 0; c < columns; c += PANEL)
        for (int64_t k = 0; k < depth; k += DEPTH_BLOCK) {
            p.a = a + k, p.b = packed + c * depth + k * PANEL, p.out = out + c;
            p.start = k ? p.out : NULL;
            p.depth = smaller(DEPTH_BLOCK, depth - k);
            fg_panel(&p, rows, columns - c);
        }
}

FG_DRIVER void fg_add_outer(real *sums, const real *a, int64_t rows, const real *b, int64_t columns, int64_t depth)
{
    /* Rows a power of two apart would fall into a few sets of the cache, so each panel of b is copied. */
    real panel[DEPTH_BLOCK * PANEL] __attribute__((aligned(LINE)));
    fg_product p = {.b = panel, .a_row = 1, .a_depth = rows, .b_row = PANEL, .start_row = columns, .out_row = columns};
    for (int64_t first = 0; first < depth; first += DEPTH_BLOCK)
        for (int64_t c = 0; c < columns; c += PANEL) {
            p.a = a + first * rows, p.start = p.out = sums + c;
            p.depth = smaller(DEPTH_BLOCK, depth - first);
            for (int64_t k = 0; k < p.depth; k++) {
                const real *from = b + (first + k) * columns + c;
                if (c + PANEL <= columns) memcpy(panel + k * PANEL, from, PANEL * sizeof(real));
                else memcpy(panel + k * PANEL, from, (columns - c) * sizeof(real));
            }
            fg_panel(&p, rows, columns - c);
        }
}

#endif
