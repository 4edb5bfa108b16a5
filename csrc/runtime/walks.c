// A step of a walk is two cache misses, one after the other. So a group of walks advances together, and each access
// is prefetched a round ahead.
#include "walks.h"

#include <stdbool.h>
#include <stddef.h>

enum { GROUP = 32, TRIES = 32 };

// SplitMix64.
static inline uint64_t next_bits(uint64_t *state) {
  uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
  bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
  return bits ^ bits >> 31;
}

static inline double uniform(uint64_t *state) { return (double)(int64_t)(next_bits(state) >> 11) * 0x1p-53; }

static inline int64_t any_edge(const fg_rows *rows, int64_t node, uint64_t *state) {
  const int64_t first = rows->offsets[node], count = rows->offsets[node + 1] - first;
  return count ? first + (int64_t)(uniform(state) * (double)count) : -1;
}

static inline bool is_node(const fg_rows *rows, int64_t node) { return (uint64_t)node < (uint64_t)rows->num_nodes; }

static inline bool has_row(const fg_rows *rows, int64_t node) {
  return is_node(rows, node) && 0 <= rows->offsets[node] && rows->offsets[node] <= rows->offsets[node + 1] &&
         rows->offsets[node + 1] <= rows->num_edges;
}

static bool has_edge(const fg_rows *rows, int64_t start, int64_t end) {
  if (!has_row(rows, start)) return false;
  const int64_t *at = rows->ends + rows->offsets[start];
  int64_t count = rows->offsets[start + 1] - rows->offsets[start];
  for (; count > 1; count -= count / 2) at += at[count / 2] <= end ? count / 2 : 0;
  return count && *at == end;
}

// The chances of a step back, to a neighbour of the previous node, and further out. The largest is 1.
typedef struct {
  double back, near, far;
} bias;

static inline double chance(const fg_rows *rows, bias by, int64_t previous, int64_t next) {
  return next == previous ? by.back : by.near != by.far && has_edge(rows, next, previous) ? by.near : by.far;
}

// By rejection, from a uniformly drawn `edge` on. If that takes long, the whole row is weighed.
static int64_t biased_edge(const fg_rows *rows, bias by, int64_t previous, int64_t node, int64_t edge, uint64_t *state) {
  const double low = by.near < by.far ? by.near : by.far, high = by.near < by.far ? by.far : by.near;
  for (int tries = 0; tries < TRIES; tries++, edge = any_edge(rows, node, state)) {
    const double drawn = uniform(state);
    const int64_t next = rows->ends[edge];
    if (next == previous ? drawn < by.back : drawn < low || (drawn < high && drawn < chance(rows, by, previous, next)))
      return edge;
  }
  double total = 0;
  for (int64_t each = rows->offsets[node]; each < rows->offsets[node + 1]; each++) {
    const double weight = chance(rows, by, previous, rows->ends[each]);
    if (uniform(state) * (total += weight) < weight) edge = each;
  }
  return edge;
}

static bool walk_group(const fg_rows *rows, bias by, int64_t count, int64_t length, uint64_t *states, int64_t *nodes,
                       int64_t *edges) {
  const bool is_biased = by.back != by.near || by.near != by.far;
  int64_t drawn[GROUP];
  for (int64_t step = 0; step < length; step++) {
    for (int64_t i = 0; i < count; i++) {
      const int64_t node = nodes[i * (length + 1) + step];
      if (!has_row(rows, node)) return false;
      if ((drawn[i] = any_edge(rows, node, &states[i])) >= 0) __builtin_prefetch(rows->ends + drawn[i]);
    }
    for (int64_t i = 0; i < count; i++) {
      int64_t *at = nodes + i * (length + 1) + step, edge = drawn[i];
      if (is_biased && step && edge >= 0) edge = biased_edge(rows, by, at[-1], at[0], edge, &states[i]);
      if (!is_node(rows, at[1] = edge < 0 ? at[0] : rows->ends[edge])) return false;
      __builtin_prefetch(rows->offsets + at[1]);
      if (edges) edges[i * length + step] = edge;
    }
  }
  return true;
}

int fg_walk(fg_rows rows, const int64_t *starts, int64_t count, int64_t length, double p, double q, uint64_t seed,
            int64_t *nodes, int64_t *edges, int threads) {
  (void)threads;
  const double least = p < q ? (p < 1 ? p : 1) : (q < 1 ? q : 1);
  const bias by = {least / p, least, least / q};
  bool done = true;
#pragma omp parallel for schedule(dynamic, 8) num_threads(threads) reduction(&& : done)
  for (int64_t first = 0; first < count; first += GROUP) {
    const int64_t size = count - first < GROUP ? count - first : GROUP;
    uint64_t states[GROUP];
    for (int64_t i = 0; i < size; i++) {
      uint64_t own = seed + (uint64_t)(first + i);
      states[i] = next_bits(&own);
      done = is_node(&rows, nodes[(first + i) * (length + 1)] = starts[first + i]) && done;
    }
    done = done && walk_group(&rows, by, size, length, states, nodes + first * (length + 1), edges ? edges + first * length : NULL);
  }
  return !done;
}

int fg_match(fg_rows rows, const double *weights, const int64_t *order, uint64_t seed, int64_t *labels) {
  for (int64_t node = 0; node < rows.num_nodes; node++) labels[node] = -1;
  for (int64_t i = 0; i < rows.num_nodes; i++) {
    const int64_t node = order[i];
    if (!has_row(&rows, node)) return 1;
    if (labels[node] >= 0) continue;
    int64_t partner = labels[node] = node, ties = 0;
    double heaviest = 0;
    for (int64_t edge = rows.offsets[node]; edge < rows.offsets[node + 1]; edge++) {
      const double weight = weights ? weights[edge] : 0;
      if (!is_node(&rows, rows.ends[edge])) return 1;
      if (labels[rows.ends[edge]] >= 0 || !(weight >= heaviest)) continue;
      ties = weight > heaviest ? 1 : ties + 1, heaviest = weight;
      if (uniform(&seed) * (double)ties < 1) partner = rows.ends[edge];
    }
    labels[node] = labels[partner] = node < partner ? node : partner;
  }
  return 0;
}

// A counting sort by the ends, and then one by the starts.
void fg_sort_rows(int64_t num_nodes, int64_t num_edges, const int64_t *starts, const int64_t *ends, int64_t *scratch,
                  int64_t *offsets, int64_t *order) {
  bool is_sorted = true;
  for (int64_t edge = 0; edge < num_edges; edge++) {
    offsets[starts[edge] + 1]++, order[edge] = edge;
    is_sorted &= !edge || starts[edge - 1] < starts[edge] || (starts[edge - 1] == starts[edge] && ends[edge - 1] <= ends[edge]);
  }
  for (int64_t node = 0; node < num_nodes; node++) offsets[node + 1] += offsets[node];
  if (is_sorted) return;
  int64_t *places = scratch, *by_end = scratch + num_nodes + 1;
  for (int64_t edge = 0; edge < num_edges; edge++) places[ends[edge] + 1]++;
  for (int64_t node = 0; node < num_nodes; node++) places[node + 1] += places[node];
  for (int64_t edge = 0; edge < num_edges; edge++) by_end[places[ends[edge]]++] = edge;
  for (int64_t node = 0; node < num_nodes; node++) places[node] = offsets[node];
  for (int64_t i = 0; i < num_edges; i++) order[places[starts[by_end[i]]]++] = by_end[i];
}
