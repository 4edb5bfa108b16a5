/* A counting sort. On a large graph each edge that it places would miss the caches, so threads first deal the edges
 * into bands of rows, and then sort each band within the cache. Both steps are stable, so threads change nothing. */
#include "runtime/grouping.h"

#include <stdlib.h>
#include <string.h>

#include "bounds.h"
#include "call.h"

enum {
    BANDS = 256, /* written to at once; there are more only where a band would outgrow `band_row` */
    AHEAD = 32   /* edges */
};

typedef uint16_t band_row; /* counted from the band's first */

typedef struct {
    const int32_t *rows, *columns;
    const int64_t *ids; /* NULL for positions */
    int64_t count;
} edge_list;

typedef struct {
    int64_t num_rows, loops, first_loop_id;
    int64_t *offsets, *edge_ids;
    int32_t *neighbours;
} grouped;

static inline int is_kept(edge_list edges, grouped out, int64_t e) { return !out.loops || edges.rows[e] != edges.columns[e]; }

/* Place the edges of the rows [first, last), from position `start` on. */
static void sort_rows(edge_list edges, grouped out, int64_t first, int64_t last, int64_t start)
{
    int64_t *next = out.offsets + 1; /* each row's next free position, which ends as the next row's offset */
    memset(next + first, 0, (last - first) * sizeof *next);
    for (int64_t e = 0; e < edges.count; e++) next[edges.rows[e]] += is_kept(edges, out, e);
    for (int64_t r = first; r < last; r++) {
        const int64_t size = next[r] + (r < out.loops);
        next[r] = start;
        start += size;
    }
    for (int64_t e = 0; e < edges.count; e++) {
        if (!is_kept(edges, out, e)) continue;
        const int64_t position = next[edges.rows[e]]++;
        out.neighbours[position] = edges.columns[e];
        if (out.edge_ids) out.edge_ids[position] = edges.ids ? edges.ids[e] : e;
    }
    for (int64_t r = first; r < smaller(last, out.loops); r++) {
        const int64_t position = next[r]++;
        out.neighbours[position] = (int32_t)r;
        if (out.edge_ids) out.edge_ids[position] = out.first_loop_id + r;
    }
}

/* The edges wait at the band's own place in the result, so they are copied out first. Returns 0 without memory. */
static int sort_band(grouped out, const band_row *band_rows, int64_t first, int64_t last, int64_t start, int64_t count)
{
    int32_t *rows = malloc((2 * count + 1) * sizeof *rows);
    int64_t *ids = out.edge_ids ? malloc((count + 1) * sizeof *ids) : NULL;
    const int fits = rows && (ids || !out.edge_ids);
    if (fits) {
        for (int64_t e = 0; e < count; e++) rows[e] = (int32_t)(first + band_rows[start + e]);
        memcpy(rows + count, out.neighbours + start, count * sizeof *rows);
        if (ids) memcpy(ids, out.edge_ids + start, count * sizeof *ids);
        sort_rows((edge_list){rows, rows + count, ids, count}, out, first, last, start);
    }
    free(rows), free(ids);
    return fits;
}

/* Returns 0 without memory. Each thread deals one slice of the edges. */
static int sort_in_bands(edge_list edges, grouped out, int slices)
{
    int shift = 0;
    while (out.num_rows >> shift > BANDS && shift < 8 * (int)sizeof(band_row)) shift++;
    const int64_t width = (int64_t)1 << shift, bands = (out.num_rows + width - 1) >> shift;
    const int64_t stride = bands + 8; /* a cache line between two slices' counters */
    int64_t *starts = calloc((slices + 1) * stride, sizeof *starts);
    band_row *band_rows = malloc((edges.count + out.loops + AHEAD) * sizeof *band_rows);
    int fits = starts && band_rows;
    if (fits) {
        int64_t *cursors = starts + stride;
#pragma omp parallel for num_threads(slices)
        for (int slice = 0; slice < slices; slice++)
            for (int64_t e = edges.count * slice / slices, stop = edges.count * (slice + 1) / slices; e < stop; e++)
                cursors[slice * stride + (edges.rows[e] >> shift)] += is_kept(edges, out, e);
        for (int64_t band = 0, position = 0; band < bands; band++) {
            starts[band] = position;
            for (int slice = 0; slice < slices; slice++) {
                const int64_t size = cursors[slice * stride + band];
                cursors[slice * stride + band] = position;
                position += size;
            }
            if (band * width < out.loops) position += smaller(width, out.loops - band * width);
        }
#pragma omp parallel for num_threads(slices)
        for (int slice = 0; slice < slices; slice++)
            for (int64_t e = edges.count * slice / slices, stop = edges.count * (slice + 1) / slices; e < stop; e++) {
                if (!is_kept(edges, out, e)) continue;
                const int64_t position = cursors[slice * stride + (edges.rows[e] >> shift)]++;
                band_rows[position] = (band_row)(edges.rows[e] & (width - 1));
                out.neighbours[position] = edges.columns[e];
                if (out.edge_ids) out.edge_ids[position] = e;
                /* The hardware follows far fewer streams than there are bands. */
                __builtin_prefetch(band_rows + position + AHEAD, 1);
                __builtin_prefetch(out.neighbours + position + AHEAD / 2, 1);
                if (out.edge_ids) __builtin_prefetch(out.edge_ids + position + AHEAD / 4, 1);
            }
        const int64_t *ends = cursors + (slices - 1) * stride;
#pragma omp parallel for schedule(dynamic) reduction(& : fits) num_threads(slices)
        for (int64_t band = 0; band < bands; band++) {
            const int64_t first = band * width, last = smaller(first + width, out.num_rows);
            fits &= sort_band(out, band_rows, first, last, starts[band], ends[band] - starts[band]);
        }
    }
    free(starts), free(band_rows);
    return fits;
}

int64_t fg_group_edges(const int32_t *rows, const int32_t *columns, int64_t count, int64_t num_rows, int64_t loops,
                       int64_t *offsets, int32_t *neighbours, int64_t *edge_ids, int *in_order, int threads)
{
    const edge_list edges = {rows, columns, NULL, count};
    const grouped out = {num_rows, loops, count, offsets, edge_ids, neighbours};
    int64_t ascending = 1;
    while (ascending < count && rows[ascending - 1] <= rows[ascending]) ascending++;
    const int is_sorted = ascending >= count, is_large = count > FG_CACHED_EDGES && num_rows > FG_CACHED_ROWS;

    offsets[0] = 0;
    if (is_sorted || !is_large || !sort_in_bands(edges, out, threads)) sort_rows(edges, out, 0, num_rows, 0);
    const int64_t total = offsets[num_rows];
    memset(neighbours + total, 0, FG_PADDING * sizeof *neighbours);
    if (edge_ids) memset(edge_ids + total, 0, FG_PADDING * sizeof *edge_ids);
    *in_order = is_sorted && !loops;
    return total;
}
