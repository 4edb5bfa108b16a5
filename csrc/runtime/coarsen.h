#include <stdint.h>

/* Visit the nodes in `order`. An unclaimed one starts a cluster and absorbs its unclaimed neighbours that have at
 * most `most_edges` edges. `members` lists the nodes cluster by cluster. Returns the number of clusters. */
int64_t fg_cluster(const int64_t *offsets, const int32_t *neighbours, const int32_t *order, int64_t num_nodes,
                   int64_t most_edges, int32_t *cluster, int32_t *members);

/* The edges between different clusters, each once, ordered by target. `seen` is scratch with a place per cluster.
 * Returns their number. */
int64_t fg_contract(const int64_t *offsets, const int32_t *neighbours, const int32_t *cluster, const int32_t *members,
                    int64_t num_nodes, int32_t *seen, int32_t *sources, int32_t *targets);

/* For each edge of a symmetric graph, the Jaccard similarity of its ends' neighbourhoods (each with the node itself),
 * estimated from Bloom filters. Returns 0, or 1 if memory ran out. */
int fg_bloom_jaccard(const int64_t *offsets, const int32_t *neighbours, int64_t num_nodes, float *similarity, int threads);
