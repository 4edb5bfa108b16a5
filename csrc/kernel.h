/* What the loop nests of a generated kernel use, and how they are handed to driver.h, which runs them. */
#ifndef FG_KERNEL_H
#define FG_KERNEL_H
#include <stdlib.h>
#include <string.h>

#include "bounds.h"
#include "call.h"
#include "simd/simd.h"

#define FG_NEST static __attribute__((noinline)) void
#define FG_MAYBE_UNUSED __attribute__((unused))

enum { FG_GROUP = 4 }; /* scalar sums take this many edges at once, so blocks hold whole groups */

/* Values per item in each area of scratch memory. */
typedef struct {
    int64_t rows, carry, kept, block;
    int64_t packed; /* in all: the weights of the products */
} fg_sizes;

/* Some whole rows, one long row, or one segment of a hub; and the block of their edges that is at hand. */
typedef struct {
    int64_t first, last; /* rows */
    int64_t origin;      /* the tile's first edge */
    int64_t begin, end;  /* the block's edges */
    int resume, finish;  /* whether the row has accumulators from an earlier block, and whether it ends in this one */
    real *rows, *carry, *kept, *block, *packed;
    int64_t rows_items, kept_items, block_items; /* room in each array of an area */
    real **partials;
} fg_tile;

typedef void (*fg_step)(int step, const fg_call *call, const fg_tile *tile);

/* All that the driver knows of a kernel. */
typedef struct {
    int sweeps, num_summed;
    const int *summed;
    fg_sizes (*item_sizes)(const fg_call *call);
    fg_step sweep_block, row_step;
    void (*chunk)(const fg_call *call, fg_tile *tile, int64_t chunk);
    void (*combine)(int sweep, const fg_call *call, real *into, const real *from);
} fg_nests;

#ifdef FG_DRIVER_LINKED
#define FG_DRIVER __attribute__((visibility("hidden")))
#else
#define FG_DRIVER static FG_MAYBE_UNUSED
#endif
#define fg_drive FG_BY_PRECISION(fg_drive32, fg_drive64) /* one library may hold both */
#define fg_panel FG_BY_PRECISION(fg_panel32, fg_panel64)
#define fg_pack FG_BY_PRECISION(fg_pack32, fg_pack64)
#define fg_multiply FG_BY_PRECISION(fg_multiply32, fg_multiply64)
#define fg_add_outer FG_BY_PRECISION(fg_add_outer32, fg_add_outer64)

#if defined(FG_TARGET_AVX512) || defined(FG_TARGET_NEON)
enum { TILE_ROWS = 6, TILE_VECTORS = 4 };
#else
enum { TILE_ROWS = 6, TILE_VECTORS = 2 };
#endif
enum { PANEL = TILE_VECTORS * LANES, DEPTH_BLOCK = 128, LINE = 64 };
enum { PACK = -1 }; /* the row step that each thread runs once, before any other */

/* out = start + a b, for at most PANEL columns of b. */
typedef struct {
    const real *a, *b, *start; /* the results start from `start`, or from zero if it is NULL */
    real *out;
    int64_t a_row, a_depth, b_row, start_row, out_row, depth;
    const char *soon, *soon_end; /* memory for the next block, fetched a little with each tile */
} fg_product;

FG_DRIVER void fg_panel(fg_product *p, int64_t rows, int64_t columns);
/* Copy a matrix as panels, into room for (columns + PANEL) * depth values. */
FG_DRIVER void fg_pack(real *packed, const real *b, int64_t depth, int64_t depth_stride, int64_t columns, int64_t column_stride);
/* out[rows, columns] = a[rows, depth] times a packed matrix. */
FG_DRIVER void fg_multiply(real *out, const real *a, int64_t rows, int64_t depth, const real *packed, int64_t columns);
/* sums[rows, columns] += the transpose of a[depth, rows] times b[depth, columns]. */
FG_DRIVER void fg_add_outer(real *sums, const real *a, int64_t rows, const real *b, int64_t columns, int64_t depth);

FG_INLINE void sweep(fg_step sweep_block, int step, const fg_call *call, fg_tile *tile, int64_t end, int finishes)
{
    tile->end = tile->origin;
    do {
        tile->resume = tile->end > tile->origin;
        tile->begin = tile->end;
        tile->end = smaller(tile->begin + call->block, end);
        tile->finish = finishes && tile->end == end;
        sweep_block(step, call, tile);
    } while (tile->end < end);
}

/* Vector stores may alias anything, so a nest copies what it reads into locals. */
#define FG_TILE_LOCALS                                                                                   \
    FG_MAYBE_UNUSED const int64_t *const offsets = call->layout->offsets;                                \
    FG_MAYBE_UNUSED const int64_t *const edge_ids = call->layout->edge_ids;                              \
    FG_MAYBE_UNUSED const int32_t *const neighbours = call->layout->neighbours;                          \
    FG_MAYBE_UNUSED const int32_t *const row_ids = call->layout->row_ids;                                \
    FG_MAYBE_UNUSED const int64_t first = t->first, last = t->last, ahead = call->prefetch;              \
    FG_MAYBE_UNUSED const int64_t origin = t->origin, begin = t->begin, end = t->end;                    \
    FG_MAYBE_UNUSED const int resume = t->resume, finish = t->finish, stream = call->stream

/* Vectors waiting to be summed across their lanes, which costs far less for many at once. */
typedef struct {
    vec *waiting;
    real *out;
    int count;
} fg_queue;

FG_INLINE void queue_flush(fg_queue *queue)
{
    if (!queue->count) return;
    _Pragma("GCC unroll 16") for (int i = 1; i < LANES; i++) if (i >= queue->count) queue->waiting[i] = vsplat(0);
    vlanes_sums(queue->out, queue->waiting, queue->count);
}

FG_INLINE void queue_sum(fg_queue *queue, vec partial)
{
    queue->waiting[queue->count++] = partial;
    if (__builtin_expect(queue->count == LANES, 0)) {
        vlanes_sums(queue->out, queue->waiting, LANES);
        queue->out += LANES;
        queue->count = 0;
    }
}

#define FG_COMBINE(kind, expression)                                                                \
    FG_INLINE void combine_##kind(real *into, const real *from, int64_t start, int64_t count)       \
    {                                                                                               \
        for (int64_t i = start; i < start + count; i++) {                                           \
            const vec a = vsplat(into[i]), b = vsplat(from[i]);                                     \
            into[i] = vfirst(expression);                                                           \
        }                                                                                           \
    }
FG_COMBINE(sum, a + b)
FG_COMBINE(prod, (a * b))
FG_COMBINE(max, vmax(a, b))
FG_COMBINE(min, vmin(a, b))

#endif
