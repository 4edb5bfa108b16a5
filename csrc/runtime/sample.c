// Breadth-first neighbour sampling. Each node is expanded once, in the hop after it was first reached. Nodes are
// renumbered through a hash table, so a batch touches no array of the graph's size.
#include "sample.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static bool reserve(fg_sample_list *list, int64_t extra) {
  if (extra <= list->capacity - list->size) return true;
  const int64_t capacity = list->size + (extra > list->size ? extra : list->size);
  if ((uint64_t)capacity > SIZE_MAX / sizeof(int64_t)) return false;
  int64_t *items = realloc(list->items, (size_t)capacity * sizeof(int64_t));
  if (!items) return false;
  list->items = items;
  list->capacity = capacity;
  return true;
}

// The room must be reserved.
static void push(fg_sample_list *list, int64_t item) { list->items[list->size++] = item; }

// An open-addressing map between non-negative integers, at most half full. Every byte of a free cell is 0xff.
typedef struct {
  int64_t key, value;
} cell;

typedef struct {
  cell *cells;
  int bits;
} table;

static uint64_t home(const table *map, int64_t key) { return (uint64_t)key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - map->bits); }

static cell *find(const table *map, int64_t key) {
  const uint64_t mask = (UINT64_C(1) << map->bits) - 1;
  uint64_t at = home(map, key);
  while (map->cells[at].key >= 0 && map->cells[at].key != key) at = (at + 1) & mask;
  return &map->cells[at];
}

static void clear(table *map) { memset(map->cells, 0xff, sizeof(cell) << map->bits); }

static bool make_room(table *map, int64_t entries) {
  if (map->cells && entries <= INT64_C(1) << (map->bits - 1)) return true;
  table larger = {NULL, 2};
  while (entries > INT64_C(1) << (larger.bits - 1)) larger.bits++;
  if (larger.bits > 8 * (int)sizeof(size_t) - 5 || !(larger.cells = malloc(sizeof(cell) << larger.bits))) return false;
  clear(&larger);
  for (int64_t i = 0; map->cells && i < INT64_C(1) << map->bits; i++)
    if (map->cells[i].key >= 0) *find(&larger, map->cells[i].key) = map->cells[i];
  free(map->cells);
  *map = larger;
  return true;
}

typedef struct {
  const fg_sample_request *request;
  fg_sample_nodes *nodes;
  table *numbers;                      // For each node type: a node of a tree -> its place in `nodes`.
  const fg_sample_relation *relation;  // The one at hand,
  fg_sample_edges *edges;              // and what has been drawn of it.
  table taken;                         // The slots drawn for the row at hand.
  uint64_t random;
} sampler;

// SplitMix64, reduced to the 53 bits of a double in [0, 1).
static double uniform(sampler *self) {
  uint64_t bits = self->random += UINT64_C(0x9e3779b97f4a7c15);
  bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
  return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

static int64_t uniform_slot(sampler *self, int64_t begin, int64_t end) {
  return begin + (int64_t)(uniform(self) * (double)(end - begin));
}

// The first slot whose running sum passes a uniform point. That is never a slot of zero weight.
static int64_t weighted_slot(sampler *self, int64_t begin, int64_t end) {
  const double *cumulative = self->relation->cumulative;
  const double point = uniform(self) * cumulative[end - 1];
  for (int64_t last = end - 1; begin < last;) {
    const int64_t middle = begin + (last - begin) / 2;
    if (cumulative[middle] > point) last = middle;
    else begin = middle + 1;
  }
  return begin;
}

static bool take_if_new(sampler *self, int64_t slot) {
  cell *entry = find(&self->taken, slot);
  if (entry->key >= 0) return false;
  entry->key = slot;
  push(&self->edges->slots, slot);
  return true;
}

typedef struct {
  double time;
  int64_t slot;
} runner;

static int by_time(const void *a, const void *b) {
  const runner *first = a, *second = b;
  if (first->time != second->time) return first->time < second->time ? -1 : 1;
  return (first->slot > second->slot) - (first->slot < second->slot);
}

// Gives each slot not yet taken an exponential time at the rate of its weight, and takes the earliest.
static bool race(sampler *self, int64_t begin, int64_t end, int64_t count) {
  const double *weights = self->relation->weights;
  runner *runners = malloc((size_t)(end - begin) * sizeof(runner));
  if (!runners) return false;
  int64_t size = 0;
  for (int64_t slot = begin; slot < end; slot++)
    if (weights[slot] > 0 && find(&self->taken, slot)->key < 0)
      runners[size++] = (runner){log(-log1p(-uniform(self))) - log(weights[slot]), slot};
  qsort(runners, (size_t)size, sizeof(runner), by_time);
  for (int64_t i = 0; i < size && i < count; i++) push(&self->edges->slots, runners[i].slot);
  free(runners);
  return true;
}

enum { FEW_DRAWS = 32 };

// Floyd's algorithm as below, where a scan of the slots taken costs less than a table of them.
static bool draw_few(sampler *self, int64_t begin, int64_t end, int64_t count) {
  fg_sample_list *slots = &self->edges->slots;
  int64_t *taken = slots->items + slots->size;
  for (int64_t n = 0, last = end - count; n < count; n++, last++) {
    const int64_t slot = uniform_slot(self, begin, last + 1);
    bool is_taken = false;
    for (int64_t i = 0; i < n; i++) is_taken |= taken[i] == slot;
    taken[n] = is_taken ? last : slot;
  }
  slots->size += count;
  return true;
}

// Takes `count` different slots, fewer than the row has.
static bool draw_distinct(sampler *self, int64_t begin, int64_t end, int64_t count) {
  if (!self->relation->weights && count <= FEW_DRAWS) return draw_few(self, begin, end, count);
  if (!make_room(&self->taken, count)) return false;
  clear(&self->taken);
  if (!self->relation->weights) {
    // Floyd's algorithm: one draw per slot taken, whatever the degree.
    for (int64_t last = end - count; last < end; last++)
      if (!take_if_new(self, uniform_slot(self, begin, last + 1))) take_if_new(self, last);
    return true;
  }
  // Drawing again on a repeat stalls once most of the weight is taken. The race has the same distribution.
  for (int64_t tries = 4 * count + 8; count > 0 && tries > 0; tries--)
    count -= take_if_new(self, weighted_slot(self, begin, end));
  return count == 0 || race(self, begin, end, count);
}

static int64_t first_later(const int64_t *times, int64_t begin, int64_t end, int64_t time) {
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    if (times[middle] > time) end = middle;
    else begin = middle + 1;
  }
  return begin;
}

// Appends to edges->slots the edges chosen among those that end at `node` and are no later than the tree's seed.
static bool draw(sampler *self, int64_t node, int64_t tree, int64_t fanout) {
  const fg_sample_request *request = self->request;
  const fg_sample_relation *relation = self->relation;
  fg_sample_list *slots = &self->edges->slots;
  int64_t begin = relation->offsets[node], end = relation->offsets[node + 1];
  if (relation->times) {
    end = first_later(relation->times, begin, end, request->seed_times[tree]);
    if (request->latest && fanout >= 0 && fanout < end - begin) begin = end - fanout;
  }
  const bool weighted = relation->weights && fanout >= 0;
  if (begin == end || fanout == 0 || (weighted && relation->cumulative[end - 1] == 0)) return true;
  const bool all = fanout < 0 || (!request->replace && fanout >= end - begin);
  if (!reserve(slots, all ? end - begin : fanout)) return false;
  if (all) {
    for (int64_t slot = begin; slot < end; slot++)
      if (!weighted || relation->weights[slot] > 0) push(slots, slot);
  } else if (request->replace) {
    for (int64_t i = 0; i < fanout; i++) push(slots, (weighted ? weighted_slot : uniform_slot)(self, begin, end));
  } else {
    return draw_distinct(self, begin, end, fanout);
  }
  return true;
}

static int64_t key_of(int64_t node, int64_t tree) { return tree * INT32_MAX + node; }

// Gives a node the next number. A repeated seed gets a row of its own, but its first row stands for it as a source.
static bool add_node(sampler *self, int64_t type, int64_t node, int64_t tree) {
  fg_sample_nodes *nodes = &self->nodes[type];
  table *numbers = &self->numbers[type];
  if (!make_room(numbers, nodes->ids.size + 1) || !reserve(&nodes->ids, 1) || !reserve(&nodes->trees, 1)) return false;
  cell *entry = find(numbers, key_of(node, tree));
  if (entry->key < 0) *entry = (cell){key_of(node, tree), nodes->ids.size};
  push(&nodes->ids, node);
  push(&nodes->trees, tree);
  return true;
}

enum { ROWS_AT_ONCE = 32 };

// Draws the edges of a few rows. An edge from outside the sample adds its source if `grow`, and is dropped if not.
// Each step goes over all of them before the next starts, so that its cache misses overlap.
static bool expand_few(sampler *self, int64_t first_row, int64_t rows, int64_t fanout, bool grow) {
  fg_sample_edges *edges = self->edges;
  const fg_sample_nodes *targets = &self->nodes[self->relation->target_type];
  const int64_t first = edges->slots.size, type = self->relation->source_type;
  table *numbers = &self->numbers[type];
  int64_t bounds[ROWS_AT_ONCE + 1] = {first};
  for (int64_t r = 0; r < rows; r++) __builtin_prefetch(&self->relation->offsets[targets->ids.items[first_row + r]]);
  for (int64_t r = 0; r < rows; r++) {
    if (!draw(self, targets->ids.items[first_row + r], targets->trees.items[first_row + r], fanout)) return false;
    bounds[r + 1] = edges->slots.size;
  }
  if (!reserve(&edges->sources, bounds[rows] - first) || !reserve(&edges->targets, bounds[rows] - first)) return false;
  int64_t *found = edges->sources.items;
  for (int64_t i = first; i < bounds[rows]; i++) found[i] = self->relation->neighbours[edges->slots.items[i]];
  for (int64_t r = 0; r < rows; r++)
    for (int64_t i = bounds[r]; i < bounds[r + 1]; i++)
      __builtin_prefetch(&numbers->cells[home(numbers, key_of(found[i], targets->trees.items[first_row + r]))]);
  edges->slots.size = first;
  for (int64_t r = 0; r < rows; r++)
    for (int64_t i = bounds[r], tree = targets->trees.items[first_row + r]; i < bounds[r + 1]; i++) {
      int64_t source = find(numbers, key_of(found[i], tree))->value;
      if (source < 0) {
        if (!grow) continue;
        source = self->nodes[type].ids.size;
        if (!add_node(self, type, found[i], tree)) return false;
      }
      push(&edges->sources, source);
      push(&edges->targets, first_row + r);
      push(&edges->slots, edges->slots.items[i]);
    }
  return true;
}

static bool expand(sampler *self, int64_t first_row, int64_t end, int64_t fanout, bool grow) {
  for (int64_t row = first_row; row < end; row += ROWS_AT_ONCE)
    if (!expand_few(self, row, end - row < ROWS_AT_ONCE ? end - row : ROWS_AT_ONCE, fanout, grow)) return false;
  return true;
}

// `known` counts, for each type, the nodes that were there before the hop at hand.
static bool explore(sampler *self, fg_sample_edges *edges, int64_t *known) {
  const fg_sample_request *request = self->request;
  const int64_t hops = request->num_hops;
  for (int64_t type = 0; type < request->num_node_types; type++)
    if (!make_room(&self->numbers[type], 1)) return false;
  for (int64_t i = 0; i < request->num_seeds; i++)
    if (!add_node(self, request->seed_types[i], request->seeds[i], request->disjoint ? i : 0)) return false;
  for (int64_t hop = 0;; hop++) {
    for (int64_t type = 0; type < request->num_node_types; type++) {
      request->nodes_per_hop[type * (hops + 1) + hop] = self->nodes[type].ids.size - known[type];
      known[type] = self->nodes[type].ids.size;
    }
    if (hop == hops) break;
    for (int64_t r = 0; r < request->num_relations; r++) {
      self->relation = &request->relations[r], self->edges = &edges[r];
      const int64_t type = self->relation->target_type, before = edges[r].slots.size;
      const int64_t newest = known[type] - request->nodes_per_hop[type * (hops + 1) + hop];
      if (!expand(self, newest, known[type], self->relation->fanouts[hop], true)) return false;
      request->edges_per_hop[r * hops + hop] = edges[r].slots.size - before;
    }
  }
  for (int64_t r = 0; request->induced && r < request->num_relations; r++) {
    self->relation = &request->relations[r], self->edges = &edges[r];
    edges[r].sources.size = edges[r].targets.size = edges[r].slots.size = 0;
    if (!expand(self, 0, known[self->relation->target_type], -1, false)) return false;
  }
  return true;
}

int fg_sample_neighbours(const fg_sample_request *request, fg_sample_nodes *nodes, fg_sample_edges *edges) {
  const size_t types = (size_t)request->num_node_types;
  sampler self = {.request = request, .nodes = nodes, .random = request->random_seed};
  self.numbers = calloc(types, sizeof(table));
  int64_t *known = calloc(types, sizeof(int64_t));
  const bool done = self.numbers && known && explore(&self, edges, known);
  for (size_t type = 0; self.numbers && type < types; type++) free(self.numbers[type].cells);
  free(self.numbers);
  free(self.taken.cells);
  free(known);
  return !done;
}

void fg_sample_free(const fg_sample_request *request, fg_sample_nodes *nodes, fg_sample_edges *edges) {
  for (int64_t type = 0; type < request->num_node_types; type++) {
    free(nodes[type].ids.items);
    free(nodes[type].trees.items);
  }
  for (int64_t r = 0; r < request->num_relations; r++) {
    free(edges[r].sources.items);
    free(edges[r].targets.items);
    free(edges[r].slots.items);
  }
}

void fg_sample_prepare_weights(int64_t num_nodes, const int64_t *offsets, const double *weights, double *cumulative) {
  for (int64_t node = 0; node < num_nodes; node++) {
    double largest = 0, sum = 0;
    for (int64_t slot = offsets[node]; slot < offsets[node + 1]; slot++)
      if (weights[slot] > largest) largest = weights[slot];
    for (int64_t slot = offsets[node]; slot < offsets[node + 1]; slot++)
      cumulative[slot] = sum += largest > 0 ? weights[slot] / largest : 0;
  }
}
