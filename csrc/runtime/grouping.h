/* The stable sort of edges by row. */
#include <stdint.h>

/* Beyond both, a plain sort outgrows the L2 cache, and unsorted edges are sorted in bands. */
enum { FG_CACHED_EDGES = 262144, FG_CACHED_ROWS = 16384 };

/* Group edges by row, keeping their order within a row, and return how many there are.
 * With `loops`, edges from a node to itself are left out and each row r < loops ends in a new one, of id count + r.
 * `edge_ids` may be NULL. `in_order` tells whether every edge's id is its position. */
int64_t fg_group_edges(const int32_t *rows, const int32_t *columns, int64_t count, int64_t num_rows, int64_t loops,
                       int64_t *offsets, int32_t *neighbours, int64_t *edge_ids, int *in_order, int threads);
