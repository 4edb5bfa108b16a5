#include "runtime/graph.h"

#include <string.h>

#include "runtime/grouping.h"

enum {
    PARALLEL_IDS = 1 << 16, /* fewer are done before a second thread wakes */
    FIRST_IDS = 64,         /* tell most different graphs apart */
    ROW_WORK = 3,           /* what starting and storing a row costs, in edges */
    CHUNK_WORK = 512
};

static inline int64_t id_at(uintptr_t ids, int bytes, int64_t i)
{
    return bytes == 4 ? ((const int32_t *)ids)[i] : ((const int64_t *)ids)[i];
}

int64_t fg_copy_ids(uintptr_t ids, int bytes, int64_t count, const int64_t limits[2], int32_t *copy, int threads)
{
    (void)threads;
    for (int64_t row = 0, first = 0; row < 2; row++, first += count) {
        const uint64_t limit = limits[row];
        int outside = 0;
#pragma omp parallel for reduction(| : outside) num_threads(threads) if (count > PARALLEL_IDS)
        for (int64_t i = first; i < first + count; i++) {
            const int64_t id = id_at(ids, bytes, i);
            outside |= (uint64_t)id >= limit;
            copy[i] = (int32_t)id;
        }
        for (int64_t i = first; outside && i < first + count; i++)
            if ((uint64_t)id_at(ids, bytes, i) >= limit) return i;
    }
    return -1;
}

int fg_same_ids(uintptr_t ids, int bytes, int64_t count, const int32_t *copy, int threads)
{
    if (bytes == 4) return count == 0 || memcmp((const void *)ids, copy, count * sizeof *copy) == 0;
    const int64_t *wide = (const int64_t *)ids;
    for (int64_t i = 0; i < count && i < FIRST_IDS; i++)
        if (wide[i] != copy[i]) return 0;
    int64_t differences = 0;
    (void)threads;
#ifdef __clang__ /* which vectorises unasked where it can, and warns about `simd` where it cannot */
#pragma omp parallel for reduction(| : differences) num_threads(threads) if (count > PARALLEL_IDS)
#else
#pragma omp parallel for simd reduction(| : differences) num_threads(threads) if (parallel : count > PARALLEL_IDS)
#endif
    for (int64_t i = 0; i < count; i++) differences |= wide[i] ^ (uint32_t)copy[i];
    return differences == 0;
}

void fg_share_work(fg_layout *layout, int64_t num_rows, int64_t most, int64_t most_hubs, int64_t *room)
{
    const int64_t *offsets = layout->offsets;
    int64_t *chunks = room, *hubs = chunks + most + 2, *hub_segments = hubs + most_hubs + 2;
    int64_t share = (offsets[num_rows] + ROW_WORK * num_rows) / most + 1;
    if (share < CHUNK_WORK) share = CHUNK_WORK;
    int64_t num_chunks = 0, work = 0, found = 0;
    chunks[0] = hub_segments[0] = 0;
    for (int64_t r = 0; r < num_rows; r++) {
        const int64_t degree = offsets[r + 1] - offsets[r];
        if (degree > FG_SEGMENT) {
            hub_segments[found + 1] = hub_segments[found] + (degree + FG_SEGMENT - 1) / FG_SEGMENT;
            hubs[found++] = r;
        } else {
            work += degree + ROW_WORK;
        }
        if (work >= share || r + 1 == num_rows) {
            chunks[++num_chunks] = r + 1;
            work = 0;
        }
    }
    layout->chunks = chunks, layout->hubs = hubs, layout->hub_segments = hub_segments;
    layout->num_chunks = num_chunks, layout->num_hubs = found;
}

int64_t fg_pack_layout(const int32_t *edges, int64_t count, int side, int64_t num_rows, int64_t loops, int64_t most,
                       fg_layout *room)
{
    const int64_t length = count + loops + FG_PADDING, most_hubs = length / FG_SEGMENT + 1;
    const int64_t words = num_rows + 1 + length + most + 2 * most_hubs + 6;
    if (!room) return 2 + (words * sizeof(int64_t) + length * sizeof(int32_t)) / sizeof *room;
    int64_t *offsets = (int64_t *)(room + 1), *ids = offsets + num_rows + 1;
    int32_t *neighbours = (int32_t *)(offsets + words);
    int in_order;
    const int32_t *rows = edges + side * count, *columns = edges + !side * count;
    const int64_t used = fg_group_edges(rows, columns, count, num_rows, loops, offsets, neighbours, ids, &in_order, 1);
    *room = (fg_layout){.offsets = offsets, .neighbours = neighbours, .edge_ids = in_order ? NULL : ids};
    fg_share_work(room, num_rows, most, most_hubs, ids + length);
    return used;
}

void fg_reorder_rows(const int64_t *offsets, const int32_t *neighbours, const int64_t *edge_ids, const int32_t *order,
                     int64_t num_rows, int64_t *new_offsets, int32_t *new_neighbours, int64_t *new_edge_ids)
{
    int64_t position = new_offsets[0] = 0;
    for (int64_t r = 0; r < num_rows; r++) {
        for (int64_t e = offsets[order[r]]; e < offsets[order[r] + 1]; e++, position++) {
            new_neighbours[position] = neighbours[e];
            if (new_edge_ids) new_edge_ids[position] = edge_ids ? edge_ids[e] : e;
        }
        new_offsets[r + 1] = position;
    }
    memset(new_neighbours + position, 0, FG_PADDING * sizeof *new_neighbours);
    if (new_edge_ids) memset(new_edge_ids + position, 0, FG_PADDING * sizeof *new_edge_ids);
}

void fg_copy_rows(const char *from, int64_t from_stride, char *to, int64_t to_stride, int64_t rows, int64_t bytes,
                  int threads)
{
    (void)threads;
#pragma omp parallel for num_threads(threads) if (rows * bytes > 4 * PARALLEL_IDS)
    for (int64_t r = 0; r < rows; r++) memcpy(to + r * to_stride, from + r * from_stride, bytes);
}
