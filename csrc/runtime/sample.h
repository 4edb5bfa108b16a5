// Neighbour sampling: the subgraph that a few hops of bounded fan-out reach from some seed nodes.
#ifndef FG_SAMPLE_H
#define FG_SAMPLE_H

#include <stdint.h>

typedef struct {
  int64_t num_nodes;
  const int64_t *offsets;     // A valid CSR by target.
  const int32_t *neighbours;
  const double *weights;      // In CSR order, finite and not negative; NULL for uniform draws.
  const double *cumulative;   // From fg_sample_prepare_weights.
  int64_t num_seeds;
  const int64_t *seeds;       // Below num_nodes.
  int64_t num_hops;
  const int64_t *fanouts;     // -1 takes every neighbour.
  int replace, disjoint, induced;
  uint64_t random_seed;
  int64_t *nodes_per_hop;     // Written: the seeds, then each hop.
  int64_t *edges_per_hop;     // Written: each hop.
} fg_sample_request;

typedef struct {
  int64_t *items;
  int64_t size, capacity;
} fg_sample_list;

typedef struct {
  fg_sample_list nodes, trees;              // Per node: its id in the graph and, if disjoint, its seed's number.
  fg_sample_list sources, targets, slots;   // Per edge: its ends in `nodes`, and its place in the CSR.
} fg_sample;

// Writes each row's running sums of weights, on a scale of the row's own so that they cannot overflow.
void fg_sample_prepare_weights(int64_t num_nodes, const int64_t *offsets, const double *weights, double *cumulative);

// Fills a zeroed `sample`, which needs fg_sample_free whatever the result. Returns 0, or 1 when memory ran out.
int fg_sample_neighbours(const fg_sample_request *request, fg_sample *sample);

void fg_sample_free(fg_sample *sample);

#endif
