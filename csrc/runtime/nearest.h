// Neighbour search: for each query, the nearest points of its own example, up to a number and within a distance.
#ifndef FG_NEAREST_H
#define FG_NEAREST_H

#include <stdint.h>

typedef struct {
  int64_t dim, num_examples;
  const double *points, *queries;                 // Finite rows of `dim` values; fewer than 2^31 of each.
  const int64_t *point_offsets, *query_offsets;   // The rows of each example.
  const int64_t *left_out;                        // For each query, a point that is not its neighbour; or NULL.
  int64_t most;                                   // At least 1. Among equally near points, the lower ids win.
  int64_t most_pairs;                             // The search gives up if there are more in all.
  double squared_radius;                          // Neighbours are strictly nearer. Negative for no limit.
  int threads;
} fg_nearest_request;

typedef struct fg_nearest fg_nearest;

// Writes the number of pairs found. Returns what fg_nearest_free must be given, or NULL when it gave up or
// memory ran out.
fg_nearest *fg_nearest_search(const fg_nearest_request *request, int64_t *num_pairs);

// Writes the pairs, ordered by query, and then by id if there is a radius and by distance if not.
void fg_nearest_write(const fg_nearest *found, int64_t *queries, int64_t *points, int threads);

void fg_nearest_free(fg_nearest *found);

// Farthest point sampling: from each example's point in `firsts` on, always the one farthest from those before it.
// `query_offsets` are the examples' places in `sample`, and none has more than points. Returns 1 if memory ran out.
int fg_nearest_spread(const fg_nearest_request *request, const int64_t *firsts, int64_t *sample);

#endif
