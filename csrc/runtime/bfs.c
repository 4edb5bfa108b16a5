/* Level-synchronous breadth-first search, after Beamer, Asanovic and Patterson (2012).
 *
 * Top-down, the frontier offers itself to its unvisited neighbours, and the lowest id wins. Bottom-up, each unvisited
 * node takes its first visited in-neighbour, which can only be in the frontier. Either way threads change no parent. */
#include "runtime/bfs.h"

#include <stdlib.h>
#include <string.h>

enum {
    PARALLEL_WORK = 8192,
    BATCH = 512,    /* nodes that a thread collects before it appends them to the queue */
    EARLY_EXIT = 14 /* bottom-up reads about one in this many of the unvisited nodes' edges */
};

typedef struct {
    fg_adjacency out, in;
    int64_t num_nodes, level;
    int64_t *distance, *parent;
    uint64_t *visited, *fresh; /* `visited` changes only between levels */
    int32_t *queue;            /* every reached node, level by level */
    int64_t head, tail, end;   /* the frontier is [head, tail); the next one grows to `end` */
    int64_t next_edges;
} search;

typedef struct {
    int32_t nodes[BATCH];
    int64_t count, edges;
} batch;

static inline int has(const uint64_t *bits, int32_t node) { return bits[node >> 6] >> (node & 63) & 1; }

static void flush(search *s, batch *b)
{
    memcpy(s->queue + __atomic_fetch_add(&s->end, b->count, __ATOMIC_RELAXED), b->nodes, b->count * sizeof *b->nodes);
    __atomic_fetch_add(&s->next_edges, b->edges, __ATOMIC_RELAXED);
    b->count = b->edges = 0;
}

static inline void reach(search *s, batch *b, int32_t node)
{
    s->distance[node] = s->level + 1;
    b->edges += s->out.offsets[node + 1] - s->out.offsets[node];
    b->nodes[b->count++] = node;
    if (b->count == BATCH) flush(s, b);
}

static inline void mark_visited(search *s, int32_t node) { s->visited[node >> 6] |= 1ULL << (node & 63); }

/* Parents are compared as unsigned, so that -1 loses to every id. */
static void top_down(search *s, int threads)
{
    const int32_t *neighbours = s->out.neighbours;
    const uint64_t *visited = s->visited;
    (void)threads;
#pragma omp parallel num_threads(threads)
    {
        batch b = {.count = 0};
#pragma omp for schedule(dynamic, 32) nowait
        for (int64_t position = s->head; position < s->tail; position++) {
            const uint64_t from = s->queue[position];
            for (int64_t e = s->out.offsets[from], stop = s->out.offsets[from + 1]; e < stop; e++) {
                if (has(visited, neighbours[e])) continue;
                uint64_t *parent = (uint64_t *)s->parent + neighbours[e], held = __atomic_load_n(parent, __ATOMIC_RELAXED);
                while (from < held && !__atomic_compare_exchange_n(parent, &held, from, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
                if (held == UINT64_MAX) reach(s, &b, neighbours[e]);
            }
        }
        flush(s, &b);
    }
    for (int64_t position = s->tail; position < s->end; position++) mark_visited(s, s->queue[position]);
}

/* The same for a small level, of which a road network has thousands. Its branches would all be guesses, so it has none. */
static void top_down_alone(search *s)
{
    const int64_t *offsets = s->out.offsets;
    const int32_t *neighbours = s->out.neighbours;
    const uint64_t *visited = s->visited;
    uint64_t *parent = (uint64_t *)s->parent;
    int32_t *queue = s->queue;
    int64_t end = s->tail, edges = 0;
    for (int64_t position = s->head, tail = s->tail; position < tail; position++) {
        const uint64_t from = queue[position];
        for (int64_t e = offsets[from], stop = offsets[from + 1]; e < stop; e++) {
            const int32_t node = queue[end] = neighbours[e];
            const uint64_t held = parent[node], offered = from | -(uint64_t)has(visited, node);
            parent[node] = offered < held ? offered : held;
            end += held == UINT64_MAX;
        }
    }
    for (int64_t position = s->tail; position < end; position++) {
        const int32_t node = queue[position];
        __builtin_prefetch(neighbours + offsets[node]);
        mark_visited(s, node);
        s->distance[node] = s->level + 1;
        edges += offsets[node + 1] - offsets[node];
    }
    s->end = end, s->next_edges = edges;
}

static void bottom_up(search *s, int threads)
{
    const int64_t words = (s->num_nodes + 63) / 64, *offsets = s->in.offsets;
    const int32_t *neighbours = s->in.neighbours;
    const uint64_t *visited = s->visited;
    (void)threads;
#pragma omp parallel num_threads(threads)
    {
        batch b = {.count = 0};
#pragma omp for schedule(dynamic, 32) nowait
        for (int64_t word = 0; word < words; word++) {
            /* Rows lie too far apart for the hardware to see what comes next. */
            for (uint64_t open = word + 1 < words ? ~visited[word + 1] : 0; open; open &= open - 1)
                __builtin_prefetch(neighbours + offsets[64 * (word + 1) + __builtin_ctzll(open)]);
            uint64_t found = 0;
            for (uint64_t open = ~visited[word]; open; open &= open - 1) {
                const int32_t node = (int32_t)(64 * word + __builtin_ctzll(open));
                for (int64_t e = offsets[node]; e < offsets[node + 1]; e++)
                    if (has(visited, neighbours[e])) {
                        s->parent[node] = neighbours[e];
                        reach(s, &b, node);
                        found |= open & -open;
                        break;
                    }
            }
            s->fresh[word] = found;
        }
        flush(s, &b);
    }
    for (int64_t word = 0; word < words; word++) s->visited[word] |= s->fresh[word];
}

static void expand(search *s, int goes_up, int64_t work, int threads)
{
    if (goes_up) bottom_up(s, work > PARALLEL_WORK ? threads : 1);
    else if (work > PARALLEL_WORK) top_down(s, threads);
    else top_down_alone(s);
}

void fg_bfs_visit(const int64_t *nodes, int64_t count, int64_t *parent, uint64_t *visited)
{
    search s = {.visited = visited};
    for (int64_t i = 0; i < count; i++) {
        parent[nodes[i]] = nodes[i];
        mark_visited(&s, (int32_t)nodes[i]);
    }
}

int64_t fg_bfs_level(fg_adjacency out, fg_adjacency in, int64_t num_nodes, int64_t count, int goes_up, int64_t work,
                     int threads, int64_t *distance, int64_t *parent, uint64_t *visited, int32_t *queue)
{
    const int64_t words = num_nodes / 64 + 1;
    search s = {.out = out, .in = in, .num_nodes = num_nodes, .distance = distance, .parent = parent,
                .visited = visited, .fresh = visited + words, .queue = queue, .tail = count, .end = count};
    visited[words - 1] |= ~0ULL << (num_nodes & 63);
    expand(&s, goes_up, work, threads);
    return s.end;
}

int64_t fg_bfs(fg_adjacency out, fg_adjacency in, int64_t num_nodes, int64_t source, int direction, int threads,
               int64_t *distance, int64_t *parent, int64_t *trace)
{
    const int64_t words = num_nodes / 64 + 1;
    search s = {.out = out, .in = in, .num_nodes = num_nodes, .distance = distance, .parent = parent, .tail = 1};
    s.visited = calloc(2 * words, sizeof *s.visited);
    s.queue = malloc((num_nodes + 1) * sizeof *s.queue);
    if (!s.visited || !s.queue) {
        free(s.visited), free(s.queue);
        return -1;
    }
    s.fresh = s.visited + words;
#pragma omp parallel for num_threads(threads) if (num_nodes > 16 * PARALLEL_WORK)
    for (int i = 0; i < 2; i++) memset(i ? distance : parent, 0xff, num_nodes * sizeof *distance);
    s.visited[words - 1] = ~0ULL << (num_nodes & 63); /* the bits past the last node */
    mark_visited(&s, (int32_t)source);
    s.queue[0] = (int32_t)source;
    distance[source] = 0;
    parent[source] = source;

    int64_t edges = out.offsets[source + 1] - out.offsets[source], unvisited_edges = out.offsets[num_nodes];
    for (; s.head < s.tail; s.level++, trace += 3) {
        unvisited_edges -= edges;
        const int64_t down = edges + s.tail - s.head, up = unvisited_edges / EARLY_EXIT + (num_nodes - s.tail) / 2 + words;
        const int goes_up = direction == FG_EITHER_DIRECTION ? up < down : direction == FG_BOTTOM_UP;
        trace[0] = s.tail - s.head, trace[1] = edges, trace[2] = goes_up ? FG_BOTTOM_UP : FG_TOP_DOWN;
        s.end = s.tail, s.next_edges = 0;
        expand(&s, goes_up, goes_up ? up : down, threads);
        s.head = s.tail, s.tail = s.end, edges = s.next_edges;
    }
    free(s.visited), free(s.queue);
    return s.level;
}
