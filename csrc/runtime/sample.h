// Neighbour sampling: the subgraph that a few hops of bounded fan-out reach from some seed nodes.
#ifndef FG_SAMPLE_H
#define FG_SAMPLE_H

#include <stdint.h>

// The edges of one type. A plain graph has one type of edge and one of node.
typedef struct {
  int64_t source_type, target_type;
  const int64_t *offsets;     // A valid CSR by target.
  const int32_t *neighbours;
  const int64_t *times;       // In CSR order, rising within each row; NULL for edges that have always been there.
  const double *weights;      // In CSR order, finite and not negative; NULL for uniform draws.
  const double *cumulative;   // From fg_sample_prepare_weights.
  const int64_t *fanouts;     // One for each hop. -1 takes every neighbour.
} fg_sample_relation;

typedef struct {
  int64_t num_node_types, num_relations, num_hops;
  const fg_sample_relation *relations;
  int64_t num_seeds;
  const int64_t *seeds, *seed_types;   // Valid nodes of those types.
  const int64_t *seed_times;           // Needed if a relation has times, and then `disjoint` must be set.
  int replace, disjoint, induced;
  int latest;                          // Draw among a row's last `fanout` edges only. Not with weights.
  uint64_t random_seed;
  int64_t *nodes_per_hop;              // Written: for each type, the seeds and then each hop.
  int64_t *edges_per_hop;              // Written: for each relation, each hop.
} fg_sample_request;

typedef struct {
  int64_t *items;
  int64_t size, capacity;
} fg_sample_list;

typedef struct {
  fg_sample_list ids, trees;   // Per node: its id in the graph and, if disjoint, its seed's number.
} fg_sample_nodes;

typedef struct {
  fg_sample_list sources, targets, slots;   // Per edge: its ends among the sampled nodes, and its place in the CSR.
} fg_sample_edges;

// Writes each row's running sums of weights, on a scale of the row's own so that they cannot overflow.
void fg_sample_prepare_weights(int64_t num_nodes, const int64_t *offsets, const double *weights, double *cumulative);

// Fills a zeroed entry for each node type and each relation. They need fg_sample_free whatever the result.
// Returns 0, or 1 when memory ran out.
int fg_sample_neighbours(const fg_sample_request *request, fg_sample_nodes *nodes, fg_sample_edges *edges);

void fg_sample_free(const fg_sample_request *request, fg_sample_nodes *nodes, fg_sample_edges *edges);

#endif
