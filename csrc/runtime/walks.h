// Random walks and matchings, on edges that are sorted by their start and then by their end.
#ifndef FG_WALKS_H
#define FG_WALKS_H

#include <stdint.h>

typedef struct {
  int64_t num_nodes, num_edges;
  const int64_t *offsets, *ends;  // Checked as they are read, so that a call costs nothing for the rest of the graph.
} fg_rows;

// Sorts valid edges stably. Writes the rows' `offsets`, which are given as zeros, and the edges' ids in `order`.
// `scratch` holds num_nodes + 1 zeros, and has room for num_edges more.
void fg_sort_rows(int64_t num_nodes, int64_t num_edges, const int64_t *starts, const int64_t *ends, int64_t *scratch,
                  int64_t *offsets, int64_t *order);

// node2vec's walks: `length` + 1 nodes and, unless `edges` is NULL, `length` edges for each start. A walk stays at a
// node without edges, by the edge -1. The result does not depend on `threads`. Returns 1 for an id out of range.
int fg_walk(fg_rows rows, const int64_t *starts, int64_t count, int64_t length, double p, double q, uint64_t seed,
            int64_t *nodes, int64_t *edges, int threads);

// Each node in `order` that is still free is paired with its heaviest free neighbour, and both get the lower id as
// their label. Ties are broken at random, and `weights` may be NULL. Returns 1 for an id out of range.
int fg_match(fg_rows rows, const double *weights, const int64_t *order, uint64_t seed, int64_t *labels);

#endif
