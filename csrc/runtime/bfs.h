#include <stdint.h>

enum { FG_TOP_DOWN, FG_BOTTOM_UP, FG_EITHER_DIRECTION };

typedef struct {
    const int64_t *offsets;
    const int32_t *neighbours;
} fg_adjacency;

/* Breadth-first search from `source`, along `out` edges; `in` holds their reverses, and top-down needs none.
 * Unreached nodes get -1, and the source is its own parent. For each level, `trace` gets its nodes, the edges that
 * leave them and the direction in which it was expanded; it needs room for one level per node.
 * Returns the number of levels, or -1 if memory ran out. */
int64_t fg_bfs(fg_adjacency out, fg_adjacency in, int64_t num_nodes, int64_t source, int direction, int threads,
               int64_t *distance, int64_t *parent, int64_t *trace);

/* The same, level by level, for a search that another device takes turns in. `parent` starts as -1, and `visited` as
 * 2 * (num_nodes / 64 + 1) zeros. The frontier is the first `count` nodes of `queue`, and has been visited. The next
 * one follows it there, up to the position that is returned. */
void fg_bfs_visit(const int64_t *nodes, int64_t count, int64_t *parent, uint64_t *visited);
int64_t fg_bfs_level(fg_adjacency out, fg_adjacency in, int64_t num_nodes, int64_t count, int goes_up, int64_t work,
                     int threads, int64_t *distance, int64_t *parent, uint64_t *visited, int32_t *queue);
